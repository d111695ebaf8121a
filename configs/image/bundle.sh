#!/bin/sh
# usage: bundle.sh VENV
#
# Make /opt/warmpod-image/ID: warmpod, Python, CRIU and every library that they load, down to the C
# library. Copied to that same path, it runs on a node whatever that node's distribution.
set -eu
venv=$1
criu=$(PATH=/usr/sbin:/usr/bin command -v criu)
version=$("$criu" --version | sed -n 's/^Version: //p')
dpkg --compare-versions "$version" ge 4.2 || {
    echo "CRIU $version is too old: build on a system that has 4.2 or later" >&2
    exit 1
}

python=$(readlink -f "$venv/bin/python3")
name=$(basename "$python")
# Each build has its own path, so that an upgrade leaves the running one whole.
top=/opt/warmpod-image/$(od -An -N6 -tx1 /dev/urandom | tr -d ' ')
packages=$top/lib/python3/dist-packages
mkdir -p "$top/bin" "$top/bundled" "$top/libs" "$packages"

cp "$python" "$top/libs/python3"
cp "$criu" "$top/libs/criu"
# CRIU runs these, and needs GNU's.
cp /usr/bin/tar /usr/bin/gzip "$top/libs/"
cp -a "/usr/lib/$name" "$top/lib/"
find "$top/lib/$name" -type l -delete
cp -a "$venv/lib/$name/site-packages/." /usr/lib/python3/dist-packages/pycriu "$packages"
rm -rf "$packages/pip" "$packages"/pip-*

# ldd cannot see what is loaded by name: nftables, and the parts of the C library that the node's
# NVIDIA driver asks for.
for library in libnftables.so.1 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libgcc_s.so.1; do
    cp -L /usr/lib/*-linux-gnu/"$library" "$top/libs/"
done
needed=$(find "$top" -type f \( -name '*.so*' -o -name python3 -o -name criu -o -name tar \) \
    -exec ldd {} + 2>/dev/null | awk '$3 ~ "^/(usr|lib)" { print $3 }' | sort -u)
loader=$(ldd "$python" | awk '$1 ~ "^/" { print $1 }')
# shellcheck disable=SC2086
cp -L $needed "$top/libs/"
cp -L "$loader" "$top/libs/ld.so"

# Unlike LD_LIBRARY_PATH, the loader's flag does not pass to the node's programs that these start.
# With --argv0, Python takes the script for itself, and so starts its children through it.
for script in "$top/bin/python3" "$top/bundled/criu" "$top/bundled/tar" "$top/bundled/gzip"; do
    printf '#!/bin/sh\nexec %s --library-path %s --argv0 %s %s "$@"\n' \
        "$top/libs/ld.so" "$top/libs" "$script" "$top/libs/$(basename "$script")" >"$script"
    chmod 755 "$script"
done

printf '#!/bin/sh\nexec %s -I -m warmpod.cli "$@"\n' "$top/bin/python3" >"$top/bin/warmpod"
chmod 755 "$top/bin/warmpod"
"$top/bin/warmpod" --version
"$top/bundled/criu" --version
"$top/bin/python3" -I -c 'import warmpod.cri_proxy.serving.server, warmpod.shim.oci.images'
