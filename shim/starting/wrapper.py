"""The script that containerd runs in place of its runtime.

It is a shell script so that neither a restore nor the many calls which need no work wait for Python
to start, and so that a container still starts if Python cannot.
"""

import os
import shlex
import sys

from warmpod.api.settings import Settings
from warmpod.lifecycle import state_dir
from warmpod.linux import atomicfile, tools

_SCRIPT = """\
#!/bin/sh
# `warmpod serve` writes this file each time it starts.
verb= skip= id=
for id; do
    if [ -n "$skip" ]; then
        skip=
    elif [ -z "$verb" ]; then
        case $id in
        --root | --log | --log-format | --criu | --rootless) skip=1 ;;
        -*) ;;
        *) verb=$id ;;
        esac
    fi
done
folder={containers}/$id
log() {{ echo "step wrapper: $1" >>"$folder/{log}"; }} 2>/dev/null
roll_back() {{ {python} -I -m warmpod.shim rollback "$folder" </dev/null >>"$folder/{log}" 2>&1; }}
# Follow a restore worker's orders. A pipe is opened both ways first, so that no open can block.
# That is closed by exec, because bash keeps a copy of what a redirection closes.
obey() {{
    exec 4>&-
    printf '%s\\0' {runtime} "$@" >"$folder/{call}" && echo $$ >&6 || return
    while read -r order <&5; do
        heard=$order
        case $order in
        run) {{ setsid sh "$folder/{call}" 6>&- 7<&- 8>&- 9>&-; echo $? >&6; }} <&7 5<&- & ;;
        done) return ;;
        detached)
            true >"$folder/{detached}"
            {{ read -r order <&5; [ "$order" = done ] || roll_back; }} \
                >/dev/null 2>&1 6>&- 7<&- 8>&- 9>&- &
            return
            ;;
        esac
    done
}} 4<>"$folder/{orders}" 5<"$folder/{orders}" 6<>"$folder/{replies}" 7<&0 8>&1 9>&2
if [ "$verb" = create ] && [ -f "$folder/{plan}" ]; then
    log "create, by the plan"
    PATH={tools}:$PATH
    heard=
    [ -p "$folder/{orders}" ] && obey "$@"
    case $heard in
    done | detached) exit 0 ;;
    ?*) false ;;
    *) {python} -I -m warmpod.shim create "$folder" {runtime} "$@" 3>&2 2>>"$folder/{log}" ;;
    esac && exit 0
    log "create ended with status $?"
    roll_back
    [ -e "$folder/{restored}" ] && exit 0
    if [ -e "$folder/{journal}" ]; then
        log "the rollback failed"
        echo "warmpod: a failed restore could not be undone; the kubelet will try again" >&2
        exit 1
    fi
    log "create, by the runtime alone"
elif [ "$verb" = start ] && [ -e "$folder/{restored}" ]; then
    log "start, which the restore has done"
    exit 0
elif [ "$verb" = start ] && [ -e "$folder/{detached}" ]; then
    log "start, which waits for the restore"
    {{ exec 4>&-; read -r order <&5; }} 4<>"$folder/{hold}" 5<"$folder/{hold}" && exit 0
    [ -e "$folder/{restored}" ] && exit 0
    echo "warmpod: the restore failed; the kubelet will start the container cold" >&2
    exit 1
elif [ "$verb" = checkpoint -o "$verb" = restore ] && [ -x {python} -a -f {settings} ]; then
    PATH={tools}:$PATH
    # Not exec: containerd kills a call that it gives up on, and the GPU state must be put back.
    {python} -I -m warmpod.shim ctr "$folder" {settings} "$verb" {runtime} "$@"
    exit
fi
exec {runtime} "$@"
"""


def script(settings: Settings, runtime: str, python: str = sys.executable) -> str:
    return _SCRIPT.format(
        containers=shlex.quote(settings.containers_dir),
        tools=shlex.quote(settings.tools_dir),
        python=shlex.quote(python),
        runtime=shlex.quote(runtime),
        settings=shlex.quote(settings.copy_for_wrappers),
        plan=state_dir.PLAN,
        log=state_dir.LOG,
        journal=state_dir.JOURNAL,
        restored=state_dir.RESTORED,
        orders=state_dir.ORDERS,
        replies=state_dir.REPLIES,
        call=state_dir.CALL,
        hold=state_dir.HOLD,
        detached=state_dir.DETACHED,
    )


def install(settings: Settings) -> None:
    for runtime in settings.runtimes:
        path = settings.wrapper_for(runtime)
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        atomicfile.write_bytes(path, script(settings, runtime).encode(), 0o700, durable=True)
    tools.link(settings.tools_dir)
    atomicfile.write(settings.copy_for_wrappers, settings)
