from gpufleet.sdk.ssh.background import BackgroundProbes


class Sightings(BackgroundProbes):
    look = BackgroundProbes.refresh
