#!/bin/sh
# The chart's containers. With no argument: copy the bundle to the node, and run its install or
# uninstall there. With `watch`: keep the node installed.
#
# WARMPOD_STATE     present or absent
# WARMPOD_CONFIG    the text of warmpod's config, if the chart is to set it
# WARMPOD_SET       config keys to set on top of that, one KEY=VALUE on each line
# WARMPOD_STORE_ENV variables for the shared store, one NAME=VALUE on each line
# WARMPOD_TAINT     the key of the startup taint
# WARMPOD_TIMEOUT   how long each service may take to be healthy again
set -eu
node=/proc/1/root
bundles=/opt/warmpod-image
bundle=$(echo "$bundles"/*)
link=/usr/local/bin/warmpod
key=/etc/warmpod-key/cluster.key
credentials=/etc/warmpod-store
own_token=/run/warmpod-tokens/api
store_token=/run/warmpod-tokens/store
given=/run/warmpod-chart
timeout=${WARMPOD_TIMEOUT:-2m}
umask 077

warmpod() {
    # As a unit of the node's systemd, so that it ends properly even if this pod is deleted.
    nsenter --target 1 --mount -- systemd-run --quiet --wait --pipe --collect \
        "$bundle/bin/warmpod" "$@"
}

# Whether or not the install has worked: without warmpod, pods start cold.
untaint() {
    [ -n "${WARMPOD_TAINT:-}" ] || return 0
    cat "$own_token" >"$node$given.token"
    code=0
    warmpod untaint "$WARMPOD_TAINT" --token-file "$given.token" || code=$?
    rm "$node$given.token"
    return "$code"
}

give_up() {
    untaint || true
    echo "Delete this pod to try again." >&2
    # An exit would have the kubelet run this again and again, restarting the node's services.
    exec sleep infinity
}

# The kubelet renews it in this pod.
pass_store_token_on() {
    [ -e "$store_token" ] || return 0
    mkdir -p "$node/run/warmpod"
    cat "$store_token" >"$node/run/warmpod/.store-token"
    mv "$node/run/warmpod/.store-token" "$node/run/warmpod/store-token"
}

if [ "${1:-}" = watch ]; then
    trap exit TERM
    is_tainted=yes
    while :; do
        pass_store_token_on
        if [ "${WARMPOD_STATE:-present}" = absent ] || warmpod reconcile --timeout "$timeout"; then
            touch /run/warmpod-health/ready
        else
            rm -f /run/warmpod-health/ready
        fi
        [ -z "$is_tainted" ] || [ ! -d "$node$bundle" ] || { untaint && is_tainted=; } || true
        sleep 60 &
        wait
    done
fi

if [ ! -d "$node/run/systemd/system" ]; then
    echo "This needs hostPID, a privileged container, and a node that runs systemd." >&2
    exit 1
fi
if [ ! -d "$node$bundle" ]; then
    (umask 022 && mkdir -p "$node$bundles")
    rm -rf "$node$bundles/.draft"
    cp -a "$bundle" "$node$bundles/.draft"
    sync -f "$node$bundles"
    mv "$node$bundles/.draft" "$node$bundle"
fi

if [ "${WARMPOD_STATE:-present}" = absent ]; then
    warmpod uninstall --timeout "$timeout" || give_up
    untaint || true
    case $(readlink "$node$link") in "$bundles"/*) rm "$node$link" ;; esac
    rm -rf "$node$bundles"
    exit
fi

rm -rf "$node$given"
mkdir -p "$node$given/store"
set -- install --timeout "$timeout"
if [ -n "${WARMPOD_CONFIG:-}" ]; then
    printf '%s' "$WARMPOD_CONFIG" >"$node$given/config.toml"
    set -- "$@" --with-config "$given/config.toml"
fi
if [ -e "$key" ]; then
    cat "$key" >"$node$given/cluster.key"
    set -- "$@" --with-key "$given/cluster.key"
fi
while IFS= read -r line; do
    [ -z "$line" ] || set -- "$@" "--set=$line"
done <<END
${WARMPOD_SET:-}
END
while IFS= read -r line; do
    [ -z "$line" ] || printf '%s' "${line#*=}" >"$node$given/store/${line%%=*}"
done <<END
${WARMPOD_STORE_ENV:-}
END
for file in "$credentials"/*; do
    [ ! -f "$file" ] || cat "$file" >"$node$given/store/${file##*/}"
done
rmdir "$node$given/store" 2>/dev/null || set -- "$@" --with-credentials "$given/store"
pass_store_token_on
status=0
warmpod "$@" || status=$?
rm -rf "$node$given"
[ "$status" = 0 ] || give_up

ln -sfn "$bundle/bin/warmpod" "$node$link" || echo "The command is $bundle/bin/warmpod." >&2
# The one before this stays: a capture that it began may still be winding up.
touch "$node$bundle"
# shellcheck disable=SC2012
for old in $(ls -dt "$node$bundles"/* | tail -n +3); do
    # A sleep worker runs for as long as its container does.
    echo "${old#"$node"}/" | grep -qsFf - /proc/[0-9]*/cmdline || rm -rf "$old"
done
