# Joins stdin and stdout to `port` on this node's loopback. Exit code 69: nothing listens there.
if command -v python3 >/dev/null; then
  exec python3 -I -S -c '
import os, socket, sys, threading
try:
    server = socket.create_connection(("localhost", int(sys.argv[1])))
except OSError:
    sys.exit(69)
def send():
    try:
        for data in iter(lambda: os.read(0, 65536), b""):
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)
    except OSError:
        pass
threading.Thread(target=send, daemon=True).start()
try:
    for data in iter(lambda: server.recv(65536), b""):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
except OSError:
    pass
os._exit(0)
' "$port"
fi
# bash cannot close one direction alone, so the connection ends when either side has no more to say.
exec bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0" || exit 69
cat <&3 & cat <&0 >&3 & wait -n; kill $(jobs -p); exit 0' "$port" 2>/dev/null
