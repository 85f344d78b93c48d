#!/bin/sh
# Runs here, in place of a prompt. A jump host's ssh does not inherit BatchMode, and when it gets no answer it
# tries an empty password, which gets an address banned. So it is ended before it can.
[ -z "$SSH_ASKPASS_PROMPT" ] || exit 1 # a notice, or a question of yes or no
case $1 in
  *'(yes/no'* | 'Enter passphrase'* | 'Enter PIN'*) exit 1 ;; # ssh gives up, or tries its next key
esac
printf 'Permission denied (no key was accepted, and it asks "%s")\n' "${1% }" >&2
kill "$PPID"
exit 1
