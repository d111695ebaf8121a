"""Changes its root filesystem and its emptyDir while it starts, and describes what it then sees."""

import hashlib
import os
import shutil
import stat

from serve import serve

PLACES = (
    "/made",
    "/scratch",
    "/etc/apt",
    "/etc/default",
    "/etc/skel",
    "/etc/debian_version",
    "/etc/issue",
)


def fill(top):
    # These fail if an earlier attempt has left anything behind.
    os.makedirs(f"{top}/deep/er")
    with open(f"{top}/deep/er/random", "xb") as file:
        file.write(os.urandom(100_000))
    with open(os.fsencode(top) + b"/\xff odd\nname", "x") as file:
        file.write("odd")
    with open(f"{top}/.wh.real", "x") as file:
        file.write("not a deletion")
    with open(f"{top}/sparse", "xb") as file:
        file.seek(1 << 20)
        file.write(b"middle")
        file.truncate(4 << 20)
    os.link(f"{top}/deep/er/random", f"{top}/second-name")
    os.symlink("/etc/passwd", f"{top}/link")
    os.mkfifo(f"{top}/pipe", 0o640)
    os.chown(f"{top}/deep/er/random", 123, 456)
    os.chmod(f"{top}/deep/er/random", 0o4751)
    os.chmod(f"{top}/deep", 0o711)
    os.setxattr(f"{top}/sparse", "user.note", b"\x00\xff")
    os.utime(f"{top}/sparse", ns=(1, 1_234_567_891))


fill("/made")
fill("/scratch")
with open("/etc/debian_version", "a") as changed:
    changed.write("changed\n")
os.unlink("/etc/issue")
shutil.rmtree("/etc/skel")
shutil.rmtree("/etc/apt")
os.mkdir("/etc/apt")
shutil.rmtree("/etc/default")
os.symlink("/made", "/etc/default")
if os.path.exists("/scratch/seed"):
    with open("/scratch/seed", "a") as seed:
        seed.write("grown")
    os.unlink("/scratch/husk")
print("started")


def facts(path):
    found = os.lstat(path)
    result = [oct(found.st_mode), found.st_uid, found.st_gid]
    if stat.S_ISLNK(found.st_mode):
        return [*result, os.readlink(path)]
    if stat.S_ISREG(found.st_mode):
        with open(path, "rb") as file:
            result += [hashlib.sha256(file.read()).hexdigest(), found.st_nlink, found.st_mtime_ns]
    return result + [os.getxattr(path, name).hex() for name in os.listxattr(path)]


def tree():
    paths = [place for place in PLACES if os.path.lexists(place)]
    for path in paths:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            paths.extend(os.path.join(path, name) for name in os.listdir(path))
    return {ascii(path)[1:-1]: facts(path) for path in paths}


serve(tree)
