#!/bin/sh
# Stands in for nvidia-smi. It answers from the files that nvidia_smi.py keeps in ../driver.
driver=${0%/*}/../driver
[ ! -w "$driver/calls" ] || echo "$*" >>"$driver/calls"
while [ -e "$driver/hang" ]; do sleep 0.1; done
if [ -e "$driver/failure" ]; then
  sed 1d "$driver/failure"
  exit "$(head -n 1 "$driver/failure")"
fi

only= table= fields= units=yes
while [ $# -gt 0 ]; do
  case $1 in
    -L) exec cat "$driver/list" ;;
    -i) only=$2; shift ;;
    --query-gpu=*) table=cards fields=${1#*=} ;;
    --query-compute-apps=*) table=apps fields=${1#*=} ;;
    --query-remapped-rows=*) table=remapped fields=${1#*=} ;;
    --format=csv,noheader,nounits) units= ;;
    --format=csv,noheader) ;;
    *) echo "ERROR: Option $1 is not recognized. Please run 'nvidia-smi -h'."; exit 2 ;;
  esac
  shift
done

exec awk -F '\t' -v only="$only" -v fields="$fields" -v units="$units" '
  FNR == 1 { file++; split("", column); for (i = 1; i <= NF; i++) column[$i] = i }
  FNR == 1 && file == 2 {
    count = split(fields, wanted, ",")
    for (i = 1; i <= count; i++)
      if (!(wanted[i] in column)) { print "Field \"" wanted[i] "\" is not a valid field to query.\n"; exit 2 }
    if (!found) { print "No devices were found"; exit 6 }
    if (lost) { print "Unable to determine the device handle for " lost ": Unknown Error"; exit 15 }
  }
  FNR == 1 { next }
  file == 1 {
    if (only != "" && only != $column["index"]) next
    found = chosen[$column["uuid"]] = 1
    if ("lost" in column && $column["lost"] != "") lost = $column["lost"]
    next
  }
  $column["uuid" in column ? "uuid" : "gpu_uuid"] in chosen {
    for (i = 1; i <= count; i++) {
      value = $column[wanted[i]]
      if (!units) sub(/ (MiB|%|W)$/, "", value)
      printf "%s%s", value, i < count ? ", " : "\n"
    }
  }
' "$driver/cards" "$driver/$table"
