# Receives the bundle, of `size` bytes, in `folder`.
cd "$folder" || fail "$folder is gone"
section ready
cat <&3 >bundle.part && [ "$(wc -c <bundle.part)" -eq "$size" ] && mv bundle.part bundle || {
  rm -f bundle.part
  fail "the task's files did not arrive whole. Check the free disk and your quota in $folder"
}
