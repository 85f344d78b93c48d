"""Ways of logging in to the lab, and of finding out who the server then takes us for."""

import json
import shlex

from gpufleet.deadline import Deadline

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
PLUGIN_VERSION = "client.authentication.k8s.io/v1"


def who(client):
    return _person(client.send("POST", REVIEWS, {}, dict, Deadline(90)))


def who_by_kubectl(cluster, kubeconfig):
    return _person(json.loads(cluster.kubectl("auth", "whoami", "--output=json", kubeconfig=kubeconfig)))


def _person(review):
    user = review["status"]["userInfo"]
    user.get("extra", {}).pop("authentication.kubernetes.io/credential-id", None)
    return user


def plugin_user(folder, script, **settings):
    """A kubeconfig user whose plugin runs `script` in `folder`, after adding a line to the file `runs`."""
    program = folder / "plugin"
    program.write_text(f"#!/bin/sh\ncd {shlex.quote(str(folder))}\necho >>runs\n{script}\n")
    program.chmod(0o700)
    return {
        "exec": {
            "command": str(program),
            "apiVersion": PLUGIN_VERSION,
            "interactiveMode": "Never",
            **settings,
        }
    }


def plugin_runs(folder):
    return len((folder / "runs").read_text()) if (folder / "runs").exists() else 0


def issue(folder, **status):
    """Set what the script `cat credential` prints."""
    credential = {"kind": "ExecCredential", "apiVersion": PLUGIN_VERSION, "status": status}
    (folder / "credential.new").write_text(json.dumps(credential))
    (folder / "credential.new").replace(folder / "credential")
