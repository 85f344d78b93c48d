# User data runs on the first boot only, so it installs a service. Takes timer.
set -e
mkdir -p /usr/local/lib/gpufleet
printf %s "$timer" >/usr/local/lib/gpufleet/lease-timer
cat >/etc/systemd/system/gpufleet-lease.service <<'UNIT'
[Unit]
Description=Powers this machine off once its gpufleet lease has ended
After=network.target
[Service]
ExecStart=/bin/sh /usr/local/lib/gpufleet/lease-timer
Restart=always
RestartSec=15
OOMScoreAdjust=-1000
[Install]
WantedBy=multi-user.target
UNIT
systemctl daemon-reload
systemctl enable gpufleet-lease.service
systemctl restart --no-block gpufleet-lease.service
