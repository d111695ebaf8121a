"""What a start-up depends on, learnt from a real process in namespaces of its own."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.lifecycle.plan import CaptureOptions, CapturePlan, Container, Pod
from warmpod.linux import mounts, processes
from warmpod.shim.fs import folders
from warmpod.shim.fs.files import Files
from warmpod.shim.fs.overlay import Overlay
from warmpod.snapshot import inputs
from warmpod.snapshot.ondisk import Layout
from warmpod.snapshot.volumes import Volume, VolumeKind

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="fanotify needs root")

# It binds the volume, and then runs each line that it is sent.
PROGRAM = """
import os, sys
source, V = sys.argv[1:]
assert not os.spawnlp(os.P_WAIT, "mount", "mount", "--bind", source, V)
os.chdir("/")
print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
MODELS = (
    """mkdir v1 v2; echo 1 >v1/w; echo 2 >v2/w; ln -s v1 model; touch flag; cp /bin/true v1/run"""
)


class Source:
    def __init__(self, top, node, stack):
        self._top, self._node, self._stack = top, node, stack
        self.folder = top / "source"
        self.folder.mkdir()

    def others(self, script):
        subprocess.run(["sh", "-ec", script], cwd=self.folder, check=True)

    def start(self, kind=VolumeKind.PERSISTENT, file="", ignored=(), accept=()):
        place = self._top / "volume"
        place.touch() if file else place.mkdir()
        self.volume = Volume(str(place), str(self.folder / file), kind)
        unshare = ["unshare", "--mount", "--propagation=private", "--pid", "--fork", "--kill-child"]
        command = [*unshare, sys.executable, "-ISc", PROGRAM, self.volume.source, place]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = self._stack.enter_context(subprocess.Popen(command, **pipes))
        assert self._process.stdout.readline()
        self._ignored = tuple(f"{place}/{path}" for path in ignored)
        container = Container(
            id="", name="", pod=Pod("", "", ""), volumes=(self.volume,), addresses=("10.0.0.1",)
        )
        plan = CapturePlan(
            settings=self._node.changed(store_min_free=type(self._node.store.min_free)()),
            container=container,
            ignore_paths=self._ignored,
            accept=accept,
            fingerprint=None,
            capture=CaptureOptions(image="", per_pod_files=(f"{place}/labels",)),
        )
        # A file's times are no finer than a timer tick.
        time.sleep(0.02)
        init = processes.tree(self._process.pid)[1]
        self.files = self._stack.enter_context(Files(plan, init, ""))
        return self

    def does(self, line):
        print(line, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline()

    def goes_on_loading(self):
        time.sleep(0.02)

    def capture(self, has_fetched=False):
        staged = Layout(str(self._top))
        self.files.settle()
        self.files.save(staged, {}, has_fetched)
        self.files.write_inputs(staged)
        self._saved = inputs.load(staged.inputs)

    def change(self):
        found = inputs.first_change(
            self._saved, [self.volume], ("10.0.0.2",), ignored=self._ignored
        )
        return found and found.replace(f"{self.volume.destination}", "V")


@pytest.fixture
def source(tmp_path, node, monkeypatch):
    (upper := tmp_path / "upper").mkdir()
    monkeypatch.setattr(Overlay, "at", lambda _: Overlay(str(upper), 0, (f"upperdir={upper}",)))
    with ExitStack() as stack:
        made = Source(tmp_path, node, stack)
        made.others(MODELS)
        yield made


TURN = "ln -sfn v2 model"
AT = "fd = os.open(V, os.O_PATH); "
# What start-up does, what someone else does, and the entry that is then to blame.
CHANGES = [
    ("open(V + '/model/w').read()", TURN, "model"),
    ("os.readlink(V + '/model')", TURN, "model"),
    ("os.spawnl(os.P_WAIT, V + '/model/run', 'run')", TURN, "model"),
    ("os.symlink(V + '/model', V + '-link'); os.stat(V + '-link/w')", TURN, "model"),
    (AT + "os.stat('model/w', dir_fd=fd)", TURN, "model"),
    ("os.path.exists(V + '/flag')", "rm flag", "flag"),
    ("os.chdir(V); os.access('flag', 0)", "rm flag", "flag"),
    ("os.path.isfile(V + '/flag')", "rm flag; mkdir flag", "flag"),
    ("os.path.exists(V + '/v1/../v2/new')", "touch v2/new", "v2/new"),
    ("open(V + '/v1/w').read()", "chmod 0 v1/w", "v1/w"),
    ("os.listdir(V + '/v1'); open(V + '/v1/mine', 'w').close()", "touch v1/new", "v1"),
]


@pytest.mark.parametrize(
    ("use", "change", "entry"),
    [
        *CHANGES,
        (AT + "os.access('v1/new', 0, dir_fd=fd)", "touch v1/new", "v1/new"),
        (AT + "os.access(f'/proc/self/fd/{fd}/new', 0)", "touch new", "new"),
        ("open(V + '/out', 'w').write('mine')", "printf ours >out", "out"),
        ("os.path.exists(V + '/a/b/c')", "mkdir -p a/b/c", "a"),
        ("os.makedirs(V + '/a/b')", "rmdir a/b", "a/b"),
        (AT + "os.mkdir('a', dir_fd=fd)", "rmdir a", "a"),
        ("open(V + '/f', 'w').write('1'); os.symlink('f', V + '/a')", "rm a", "a"),
        (
            "os.mkdir(V + '/t'); open(V + '/t/f', 'w').write('1'); os.rename(V + '/t', V + '/a')",
            "printf 2 >a/f",
            "a/f",
        ),
    ],
)
def test_change_after_the_capture_is_a_miss_that_names_the_entry(source, use, change, entry):
    source.start().does(use)
    source.capture()
    source.others("touch other.log v2/other.log.1; mkfifo v1/../pipe; echo more >>v2/w")
    assert source.change() is None

    source.others(change)

    assert source.change().startswith(f"'V/{entry}' ")


@pytest.mark.parametrize(
    ("use", "change", "entry"),
    [
        *CHANGES,
        ("open(V + '/model/w').read()", f"{TURN}; ln -sfn v1 model", "model"),
        ("os.path.exists(V + '/flag')", "rm flag; touch flag", "flag"),
        ("os.stat(V + '/v1/w')", "mv v1 ../old; mv v2 v1", "v1"),
        ("open(V + '/v1/w', 'r+').read()", "echo 7 >v1/w", "v1/w"),
        ("open(V + '/v1/w', 'r+').read()", "echo 7 >../w; mv ../w v1/w", "v1/w"),
        ("os.path.exists(V + '/v3')", "cp -r v1 v3", "v3"),
        ("os.path.exists(V + '/latest')", "ln -s v1 latest", "latest"),
        ("os.listdir(V + '/v1')", "touch v1/new; rm v1/new", "v1"),
    ],
)
def test_change_during_the_load_is_not_captured_even_if_undone(source, use, change, entry):
    source.start().does(use)
    source.goes_on_loading()
    source.others(change)

    with pytest.raises(SnapshotError, match=f"/volume/{entry}' changed after"):
        source.capture()


def test_own_changes_and_harmless_ones_during_the_load_are_no_miss(source):
    source.start(ignored=["flag", "later"])
    source.does("open(V + '/model/w').read(); open(V + '/pod.log', 'a').write('1')")
    source.does("os.path.exists(V + '/cache'); os.mkdir(V + '/cache'); os.listdir(V + '/cache')")
    source.does("open(V + '/cache/t', 'w').write('1'); os.rename(V + '/cache/t', V + '/cache/f')")
    source.does("open(V + '/v1/lock', 'w').close(); os.unlink(V + '/v1/lock')")
    source.goes_on_loading()
    source.others("rm flag; touch v2/new.log; echo 2 >>pod.log; echo 3 >v2/w")
    source.capture()

    source.others("touch flag later; echo 3 >>pod.log; echo 4 >v2/w")

    assert source.change() is None


HOLD = "globals()['held'] = "


@pytest.mark.parametrize(
    ("use", "entry"),
    [
        (HOLD + "open(V + '/out', 'w')", "out"),
        (HOLD + "open(V + '/v1/w', 'w')", "v1/w"),
        (HOLD + "open(V + '/3f9a07be.jsonl', 'a')", "3f9a07be.jsonl"),
        ("import tempfile; os.close(tempfile.mkstemp(dir=V)[0])", "tmp"),
        ("import tempfile; open(tempfile.mkdtemp(dir=V) + '/a', 'w').write('1')", "tmp"),
        ("os.makedirs(V + '/out')", "out"),
        ("os.makedirs(V + '/runs/7'); open(V + '/runs/7/settings', 'w').write('1')", "runs/7"),
        ("os.mkdir(V + '/work'); os.chdir(V + '/work'); open('a', 'w').write('1')", "work"),
        (HOLD + "open(V + '/v1/w', 'r+'); held.read()", None),
        (HOLD + "open(V + '/events.jsonl', 'a'), open(V + '/2026-01-01.log', 'a')", None),
        ("os.makedirs(V + '/cache/3f9a07'); open(V + '/cache/3f9a07/k', 'w').write('1')", None),
        ("open(V + '/3f9a07be.so', 'w').write('1' * 9999); open(V + '/3f9a07.lock', 'w')", None),
        ("open(V + '/state-3f9a07be.json', 'w').write('{}')", "state-3f9a07be.json"),
        ("os.makedirs(V + '/v1', exist_ok=True)", None),
    ],
)
def test_what_start_up_made_for_its_own_pod_is_a_finding(source, use, entry):
    source.start().does(use)
    source.capture()

    said = " ".join(found.what for found in source.files.findings if found.kind == "shared-file")
    assert f"/volume/{entry}" in said if entry else not said


HUB_CACHE = """
os.chdir(V); top = 'models--org--llm-7b'
for name in ('.locks/' + top, top + '/blobs', top + '/snapshots/9f3a07be'): os.makedirs(name)
open(f'.locks/{top}/3f9a07be.lock', 'w').close()
open(f'{top}/blobs/3f9a07be.incomplete', 'w').write('1' * (1 << 20))
os.rename(f'{top}/blobs/3f9a07be.incomplete', f'{top}/blobs/3f9a07be')
os.symlink('../../blobs/3f9a07be', f'{top}/snapshots/9f3a07be/weights')
os.mkdir('run-1'); open('run-1/settings', 'w').write('1'); os.chdir('/')
"""


def test_download_is_nobodys_own_and_excuses_no_other_directory(source):
    source.start().does(f"exec({HUB_CACHE!r})")

    source.capture(has_fetched=True)

    (found,) = source.files.findings
    assert "/volume/run-1'" in found.what


def test_new_name_matters_only_if_it_was_missed_where_the_misses_are_known(source):
    source.others("ln -s v2/later dangling")
    source.start().files.misses = frozenset({"wanted", "dangling"})
    source.others("touch early")
    source.capture()

    source.others("mkdir another-model; touch v1/unrelated")
    assert source.change() is None
    source.others("touch v2/later")
    assert source.change() == "'V/v2/later' has appeared"
    source.others("touch wanted")
    assert source.change() == "'V/wanted' has appeared"


def test_large_volume_is_checked_on_the_way_to_what_was_opened(source, monkeypatch):
    monkeypatch.setattr(folders, "SMALL_VOLUME", 2)
    source.others("mkdir -p deep/revision; ln -s ../../v1/w deep/revision/w")
    source.start().does("open(V + '/deep/revision/w').read()")
    source.goes_on_loading()
    source.capture()

    source.others("touch v2/another-model")
    assert source.change() is None
    source.others("touch deep/revision/config")
    assert source.change() == "'V/deep/revision/config' has appeared"


def test_pod_that_accepts_it_is_checked_only_for_files_and_links(source):
    source.start(accept=("unopened-files",)).does("open(V + '/model/w').read()")
    source.others("rm flag; touch new")
    source.capture()

    source.others("touch newer")
    assert source.change() is None
    source.others(TURN)
    assert source.change() == "'V/model' has changed"
    assert [found.is_wrong for found in source.files.findings] == [True]


def test_copy_of_a_volume_may_have_other_times(source):
    source.start().does("os.stat(V + '/flag'); open(V + '/model/w').read()")
    source.capture()

    source.others("mv ../source ../old; cp -r ../old ../source")

    assert source.change() is None


def test_empty_dir_depends_on_what_other_containers_made_and_not_on_its_own(source):
    source.others("cp -a . ../fresh")
    source.start(VolumeKind.EMPTY_DIR).does("os.chdir(V); os.unlink('flag'); os.makedirs('a/b')")
    source.does("os.symlink('a', 'link'); os.stat('link/b'); os.path.exists('v1/new')")
    source.does("os.close(os.open('lock', os.O_RDONLY | os.O_CREAT))")
    source.capture()

    source.others("rm -r ./*; cp -a ../fresh/. .; ln -sfn v2 model")
    assert source.change() == "'V/model' has changed"
    source.others("ln -sfn v1 model")
    assert source.change() is None
    source.others("touch v1/new")
    assert source.change() == "'V/v1/new' has appeared"


@pytest.mark.parametrize(("use", "change"), [("open(V).read()", "'V' has changed"), ("0", None)])
def test_host_aliases_matter_if_they_were_read_and_the_pods_own_name_does_not(source, use, change):
    hosts = r"printf '10.0.0.{}\tpod-{}\n10.9.9.{}\tdb\n' >hosts".format
    source.others(hosts(1, 1, 1))
    source.start(VolumeKind.PER_POD, "hosts").does(use)
    source.capture()

    source.others(hosts(2, 2, 1))
    assert source.change() is None
    source.others(hosts(2, 2, 2))
    assert source.change() == change


def test_container_that_edits_its_hosts_file_is_not_captured(source):
    source.start(VolumeKind.PER_POD, "flag").does("open(V, 'a').write('10.9.9.9 db')")

    with pytest.raises(SnapshotError, match="changed after"):
        source.capture()


def test_labels_that_were_read_matter_unless_kubernetes_set_them(source):
    labels = """printf 'model="{}"\\npod-template-hash="{}"' >labels""".format
    source.others(labels("v1", "a"))
    source.start(VolumeKind.CONFIG).does("open(V + '/labels').read()")
    source.capture()

    source.others(labels("v1", "b"))
    assert source.change() is None
    source.others(labels("v2", "b"))
    assert source.change() == "'V/labels' has changed"


def test_mount_that_comes_during_the_load_is_not_captured(source, monkeypatch):
    source.start()
    monkeypatch.setattr(mounts, "below", lambda folders: {f: {"v2": "rw"} for f in folders})

    with pytest.raises(SnapshotError, match="/volume/v2' changed on the node"):
        source.capture()
