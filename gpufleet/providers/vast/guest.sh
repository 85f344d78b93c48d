# The lease is in the label, which the container reads with a key that opens only itself. Takes url and launch.
machine=$CONTAINER_ID
ask() {
  printf 'Authorization: Bearer %s' "$CONTAINER_API_KEY" |
    curl -fsS -m 10 -H @- "$@" "$url/api/v0/instances/$machine/$query"
}

read_note() {
  query='?owner=me'
  reply=$(ask -i) || return
  # Quotes inside other fields, such as this script in `onstart`, are escaped and do not match.
  label=$(printf %s "$reply" | tr -d '\n' | grep -oE '[{,] *"label": *(null|"([^"\\]|\\.)*")') || return
  note=$(printf '%s\n' "$label" | sed -n 's/.*gf-lease(\([^()]*\)).*/\1/p' | tail -n 1)
  # A copy has the label and the `onstart` of its original.
  case $label in *"gf-timer($machine)"*) ;; *"gf-timer("*) launch= ;; esac
}

end_machine() {
  query=
  ask -X DELETE -H 'Content-Type: application/json' -d '{}' | grep -q '"success": *true'
}
