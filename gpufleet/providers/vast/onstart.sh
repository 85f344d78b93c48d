# Runs at every start of the container. Takes timer.
# Vast's images open tmux on login, unless this file is there.
touch ~/.no_auto_tmux
mkdir -p /run/gpufleet
# SSH sessions lack the image's variables, so jobs read them from here.
(umask 077; sh -c 'unset CONTAINER_API_KEY JUPYTER_TOKEN HOME PWD OLDPWD SHLVL; export -p' >/run/gpufleet/variables.new)
mv /run/gpufleet/variables.new /run/gpufleet/variables
printf %s "$timer" >/run/gpufleet/lease-timer
nohup sh /run/gpufleet/lease-timer >/dev/null 2>&1 </dev/null &
