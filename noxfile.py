"""Every task of the project. `nox --list` shows them; plain `nox` runs lint, types, docs and all CPU tests."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tests"))
from workspace import PACKAGES, ROOT, lowest_pins, tag, with_siblings

SHARED = ROOT / ".nox"
SOURCES = os.pathsep.join(str(ROOT / "packages" / name / "src") for name in PACKAGES)
TOOLS = nox.project.load_toml(ROOT / "pyproject.toml")
(TORCH,) = nox.project.dependency_groups(TOOLS, "torch")
HAS_GPU = shutil.which("nvidia-smi") is not None
GPU_TESTS = "gpu and not parity and not published"
SESSIONS_AT_ONCE = int(os.environ.get("NOX_PARALLEL", "1").replace("auto", str(os.cpu_count())))

nox.needs_version = ">=2026.10.20"
# Those that need the most siblings take the longest, and so start first.
_LONGEST_FIRST = sorted(PACKAGES, key=lambda name: -len(with_siblings(name)))
nox.options.sessions = ["lint", "integration", *(f"tests({name}, cpu)" for name in _LONGEST_FIRST), "types", "docs"]


@nox.session(allow_parallel=True)
def lint(session: nox.Session) -> None:
    """Check style, formatting, and who imports whom."""
    session.install(*group(TOOLS, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": SOURCES})


@nox.session(allow_parallel=True)
def docs(session: nox.Session) -> None:
    """Build the manual into build/site. A broken link, or a gap in the reference, fails it."""
    pip_install(session, *group(TOOLS, "docs"))
    session.run("python", "website/build.py", env={"PYTHONPATH": f"{SOURCES}{os.pathsep}{ROOT / 'tests'}"})


@nox.session(allow_parallel=True)
def types(session: nox.Session) -> None:
    """Check the types of the source, strictly."""
    install(session, PACKAGES, group(TOOLS, "types"))
    session.run("mypy", *(f"packages/{name}/src" for name in PACKAGES))


@nox.session(allow_parallel=True)
@nox.parametrize(
    "package,device",
    [nox.param(name, on, id=f"{name}, {on}", tags=[on]) for on in ("cpu", "gpu") for name in PACKAGES],
)
def tests(session: nox.Session, package: str, device: str) -> None:
    """Test one package's wheel, beside its declared dependencies only."""
    if device == "gpu":
        require_gpu(session)
    install(session, [package])
    # Before the test tools arrive with dependencies of their own, which could hide an undeclared import.
    session.run("python", "tests/import_everything.py", f"treadle.{package}")
    pip_install(session, *group(TOOLS, "test"), *group(PACKAGES[package], "test"))
    pytest(session, f"packages/{package}/tests", *(["-m", GPU_TESTS] if device == "gpu" else []))


@nox.session(tags=["cpu"], allow_parallel=True)
def integration(session: nox.Session) -> None:
    """Test what crosses packages: resume, kills, torchrun, installs, public names, examples and docs."""
    install(session, PACKAGES, group(TOOLS, "test", "integration"))
    pytest(session, "tests")


@nox.session(tags=["gpu"])
def gpu(session: nox.Session) -> None:
    """Run every test that needs a GPU: those across packages, then each package's."""
    require_gpu(session)
    install(session, PACKAGES, group(TOOLS, "test", "integration"))
    pytest(session, "tests", "-m", GPU_TESTS)
    for name in PACKAGES:
        session.notify(f"tests({name}, gpu)")


@nox.session
def gpu_check(session: nox.Session) -> None:
    """Install what gpu_check.py needs, and run it: the GPU tests and the benchmarks, into one report."""
    of_packages = [each for package in PACKAGES.values() for each in group(package, "test")]
    install(session, PACKAGES, [*group(TOOLS, "test", "integration", "bench"), *of_packages])
    session.run("python", "gpu_check.py", *session.posargs)


@nox.session
def parity(session: nox.Session) -> None:
    """Compare the full-size models with the golden outputs in the folder TREADLE_REFERENCE."""
    if not Path(os.environ.get("TREADLE_REFERENCE", "missing")).is_dir():
        session.error("Set TREADLE_REFERENCE to the folder of manifests and golden outputs: see docs/contributing.md.")
    of_packages = [each for package in PACKAGES.values() for each in group(package, "test")]
    install(session, PACKAGES, [*group(TOOLS, "test"), *of_packages, "diffusers>=0.44"])  # For its MMAudio models.
    session.run("pytest", "-m", "parity" if HAS_GPU else "parity and not gpu", "packages", *session.posargs)


@nox.session
def s3(session: nox.Session) -> None:
    """Test checkpoints and shards in object storage, against SeaweedFS on loopback."""
    if shutil.which("weed") is None:
        session.error("This needs SeaweedFS's `weed` on PATH. conda-forge has it, as `seaweedfs`.")
    package = PACKAGES["checkpointing"]
    extra = [*package["project"]["optional-dependencies"]["s3"], "pyarrow"]
    install(session, ["checkpointing", "callbacks"], [*extra, *group(TOOLS, "test"), *group(package, "test")])
    session.run("pytest", "-m", "s3", "packages/checkpointing/tests", "tests/test_shard_runs.py", *session.posargs)


@nox.session
def slurm(session: nox.Session) -> None:
    """Take jobs through signals and requeues, on a real Slurm that runs on loopback."""
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if shutil.which(name) is None]:
        session.error(f"This needs {', '.join(missing)} on PATH. Debian has them in slurm-wlm and munge.")
    install(session, ["checkpointing", "callbacks"], group(TOOLS, "test"))
    session.run("pytest", "-m", "slurm", "tests/test_slurm.py", *session.posargs)


@nox.session
def ffmpeg(session: nox.Session) -> None:
    """Compare the video reader with the ffmpeg command, on files of many formats."""
    if shutil.which("ffmpeg") is None:
        session.error("This needs `ffmpeg` on PATH, with the encoders of Debian's build.")
    install(session, ["videotokenizer"], group(TOOLS, "test"))
    session.run(
        "pytest", "-m", "ffmpeg", "packages/videotokenizer/tests/test_video_against_ffmpeg.py", *session.posargs
    )


@nox.session
def browser(session: nox.Session) -> None:
    """Use `flowaudio app` in headless Chromium. Screenshots are left in the session's temporary folder."""
    if not (os.environ.get("CHROMIUM") or shutil.which("chromium")):
        session.error("This needs `chromium` on PATH, or the path of a Chromium or Chrome in CHROMIUM.")
    extra = PACKAGES["flowaudio"]["project"]["optional-dependencies"]["app"]
    install(session, ["flowaudio"], [*extra, "playwright>=1.50", *group(TOOLS, "test")])
    tests, folder = "packages/flowaudio/tests/test_flowaudio_app.py", session.create_tmp()
    session.run("pytest", "-m", "browser", tests, f"--basetemp={folder}/pages", *session.posargs)


@nox.session
def promises(session: nox.Session) -> None:
    """Store one of everything with the released code, and go on from each with today's."""
    install(session, PACKAGES, group(TOOLS, "test", "integration"))
    session.run("pytest", "-m", "promises", "tests/promises", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("package", list(PACKAGES), ids=list(PACKAGES))
def lowest(session: nox.Session, package: str) -> None:
    """Test one package with the lowest version of everything that it declares, extras and torch included."""
    if sys.version_info >= (3, 12):
        session.error("The lowest versions have wheels for Python 3.11 only. Run nox with that.")
    pins = lowest_pins(package, extras=True)
    torch = pins.pop("torch")
    if package == "trainloop":  # Its tests use `datasets`, and a later pyarrow cannot be imported with NumPy 1.
        pins["pyarrow"] = "pyarrow<26"
    # The extras diffusers and gradio need a later hub client. test_installs.py tries the lowest one without them.
    if later := {"videotokenizer": "0.34", "flowaudio": "1.16"}.get(package):
        pins["huggingface-hub"] = f"huggingface-hub=={later}"
    install(session, [package], [*pins.values(), *group(TOOLS, "test"), *group(PACKAGES[package], "test")], torch)
    pytest(session, f"packages/{package}/tests")


@nox.session
def build(session: nox.Session) -> None:
    """Build the releases of the packages named after `--`, or of all, into dist/, and name their tags."""
    if unknown := set(session.posargs) - PACKAGES.keys():
        session.error(f"There is no package {', '.join(unknown)}; choose from {', '.join(PACKAGES)}.")
    session.install("build")
    for name in session.posargs or PACKAGES:
        session.run("python", "-m", "build", "--outdir", "dist", f"packages/{name}", silent=True)
        session.log(f"The sdist and the wheel of {name} are in dist/. Their tag is {tag(name)}.")


@nox.session
def bench(session: nox.Session) -> None:
    """Run the benchmarks beside their peers: all, or those whose names start with the words after `--`."""
    scripts = [
        path
        for path in sorted(ROOT.glob("benchmarks/[!_]*.py"))
        if path.stem.startswith(tuple(session.posargs or [""]))
    ]
    if not scripts:
        session.error(f"No script in benchmarks/ starts with {' or '.join(session.posargs)}.")
    install(session, PACKAGES, group(TOOLS, "bench"))
    for script in scripts:
        session.run("python", str(script.relative_to(ROOT)))


@nox.session
def demo(session: nox.Session) -> None:
    """Train both models on the sample media, and show what they learnt."""
    install(session, PACKAGES)
    session.run("python", "examples/demo.py", *session.posargs)


def group(project: dict, *names: str) -> Sequence[str]:
    """The requirements in a pyproject.toml's dependency groups."""
    return nox.project.dependency_groups(project, *names)


def require_gpu(session: nox.Session) -> None:
    """Fail, rather than pass by running nothing."""
    message = "This session needs an NVIDIA GPU, and there is none here. Plain `nox` runs the CPU tests."
    if not HAS_GPU:
        session.error(message)
    share_torch(session)
    session.run("python", "-c", f"import sys, torch; torch.cuda.is_available() or sys.exit({message!r})")


def pytest(session: nox.Session, *arguments: str) -> None:
    """Run tests, with one single-threaded worker for each of this session's cores. If they pass, delete their files."""
    cores = (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1) // SESSIONS_AT_ONCE
    workers = ["-n", str(cores), "--dist", "worksteal"] if cores > 1 else []
    session.run("pytest", *workers, *arguments, *session.posargs, env={"OMP_NUM_THREADS": "1"})
    shutil.rmtree(session.create_tmp(), ignore_errors=True)  # nox made this the session's TMPDIR.


def install(session: nox.Session, packages: Iterable[str], others: Sequence[str] = (), torch: str = TORCH) -> None:
    """Install fresh wheels of the packages and of the siblings that they declare."""
    session.env["PYTHONDONTWRITEBYTECODE"] = ""  # Where that is set, every process would compile torch anew.
    if not share_torch(session, torch):
        return
    wheels = [str(wheel(session, name)) for name in sorted(with_siblings(*packages))]
    if session.virtualenv._reused:  # pip would keep an older build of the same version.
        pip_install(session, "--force-reinstall", "--no-deps", *wheels)
    pip_install(session, *wheels, *others)


def pip_install(session: nox.Session, *arguments: str) -> None:
    """Modules are compiled when they are first imported; most never are."""
    session.install("--no-compile", *arguments)


def wheel(session: nox.Session, name: str) -> Path:
    backend = shared_folder(session, "_hatchling", PACKAGES[name]["build-system"]["requires"])
    output = Path(session.create_tmp()).resolve() / name
    shutil.rmtree(output, ignore_errors=True)
    with session.chdir(ROOT / "packages" / name):
        command = ["python", "-m", "hatchling", "build", "--target", "wheel", "--directory", str(output)]
        session.run_install(*command, env={"PYTHONPATH": str(backend)}, silent=True, log=False)
    (built,) = output.glob("*.whl")
    return built


def share_torch(session: nox.Session, pinned: str = TORCH) -> bool:
    """Put the one installation of torch on the session's path. Without a GPU, a CPU build if pip finds one.

    Returns False if nox was told to install nothing.
    """
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    if (site := session.run_install("python", "-c", code, silent=True, log=False)) is None:
        return False
    name = f"_{pinned.replace('==', '-')}-{'gpu' if HAS_GPU else 'cpu'}"
    folder = shared_folder(session, name, *([[pinned]] if HAS_GPU else [[f"{pinned}+cpu"], [pinned]]))
    (Path(str(site).strip()) / "shared_torch.pth").write_text(f"{folder}\n")
    return True


def shared_folder(session: nox.Session, name: str, *choices: Sequence[str]) -> Path:
    """A folder with the first of `choices` that pip can install. All sessions share it, and it is filled once."""
    name = f"{name}-{sys.implementation.cache_tag}"
    folder = SHARED / name / "site-packages"  # Elsewhere, Hypothesis takes torch for our code and parses all of it.
    with (SHARED / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for requirements in () if (folder / "ready").exists() else choices:
            shutil.rmtree(folder, ignore_errors=True)
            try:
                pip_install(session, "--target", str(folder), *requirements)
                break
            except nox.command.CommandFailed:
                if requirements is choices[-1]:
                    raise
        (folder / "ready").touch()
    return folder
