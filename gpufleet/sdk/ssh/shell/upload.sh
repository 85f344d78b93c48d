# Receives the job's bundle, of `size` bytes.
is_folder && [ -O "$folder" ] && cd "$folder/private" || fail "the job was torn down"
part=bundle.part
section ready
cat <&3 >"$part" && [ "$(stat -c %s "$part")" = "$size" ] || {
  rm -f "$part"
  fail "the task's files did not arrive whole. Check the free disk in $root"
}
if supervised; then mv "$part" "${part%.part}"; else rm -f "$part"; fi
