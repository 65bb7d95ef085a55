"""What every subcommand shares: errors without tracebacks, the version, and Ctrl-C."""

import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import torchray_cli as cli
from tests.test_processes import python
from torchray_cli import main

# A shell starts background jobs with Ctrl-C ignored, and children inherit that.
_START = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)"
TORCHRAY = [
    sys.executable,
    "-u",
    "-c",
    f"{_START}; import torchray_cli; sys.exit(torchray_cli.main())",
]
COMMANDS = {"demo": ["demo", "--eager", "--envs", "1", "--steps", "1", "--model"], "view": ["view"]}
ROBOT = '<mujoco><worldbody><body name="{}" pos="0 0 1"><freejoint/><geom size="0.1"/></body></worldbody></mujoco>'


def status(arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    assert status(["--version"]) == 0
    assert capsys.readouterr().out == f"torchray {project['version']}\n"


def test_the_command_line_is_parsed_without_torch():
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['_parser']().print_help(); print('torch' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", script, cli.__file__], capture_output=True, text=True, check=True)
    assert all(word in said.stdout for word in ("demo", "view", "doctor"))
    assert said.stdout.endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.xml", None, "no model file 'absent.xml'"),
        ("empty.xml", b"", "cannot read empty.xml"),
        ("cut.xml", b"<mujoco><worldbody>", "cannot read cut.xml"),
        ("noise.urdf", bytes(range(256)), "cannot read noise.urdf"),
        ("latin.xml", "<mujoco><worldbody><t\xeate/></worldbody></mujoco>".encode("latin-1"), "latin.xml"),
        ("name.xml", ROBOT.format("tête").encode("latin-1"), "UTF-8"),
        ("robot.stl", b"solid", "cannot read robot.stl"),
        ("lost.xml", b'<mujoco><asset><mesh file="lost.stl"/></asset></mujoco>', "lost.stl"),
        ("other.xml", ROBOT.format("torso").encode(), "no body matches 'base'; the nearest are"),
    ],
)
def test_a_bad_model_is_explained(command, name, content, message, capsys):
    if content is not None:
        Path(name).write_bytes(content)
    assert status([*COMMANDS[command], name, "--body", "base"]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().glob("*.png"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_output_is_explained_and_overwrites_nothing(command, capsys):
    Path("robot.xml").write_text(ROBOT.format("base"))
    Path("folder.png").mkdir()
    Path("broken.png").symlink_to("absent/picture.png")
    for output in ("robot.xml", "absent/picture.png", "folder.png", "broken.png", "x" * 300 + ".png"):
        assert status([*COMMANDS[command], "robot.xml", "--body", "base", "--output", output]) == 2
        assert output in capsys.readouterr().err.splitlines()[-1]
    assert Path("robot.xml").read_text() == ROBOT.format("base")


@pytest.mark.parametrize("command", COMMANDS)
def test_what_is_added_to_a_model_takes_none_of_its_defaults(command, capsys):
    default = '<default><geom type="capsule" fromto="0 0 0 0 0 0.01" rgba="0 0 0 0" group="4"/></default>'
    cloth = '<flexcomp name="cloth" count="2 2 1" spacing="0.1 0.1 0.1" dim="2" pos="0 0 3" rigid="true"/>'
    model = ROBOT.format("base").replace("<worldbody>", f"{default}<worldbody>{cloth}")
    Path("robot.xml").write_text(model)
    assert status([*COMMANDS[command], "robot.xml", "--body", "base"]) == 0
    said = capsys.readouterr()
    assert "1 SDF geoms or flexes" in said.out + said.err
    assert "hit nothing" not in said.err


@pytest.mark.slow
def test_spaces_and_accents_survive_an_ascii_terminal_with_the_core_packages_alone():
    (folder := Path("mes modèles 机器人")).mkdir()
    (folder / "l'été.xml").write_text(ROBOT.format("tête"), encoding="utf-8")
    absent = "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'viser', 'trimesh', 'OpenGL'])); "
    script = f"{absent}from torchray_cli import main; a = sys.argv[1:]; "
    script += "print('#', main(['view', *a, '--pos', '0.2', '0', '0']), main(['view', *a, '--serve'])); "
    script += "main(['demo', '--eager', '--steps', '1', '--envs', '1', '--model', *a[:3]])"
    arguments = [folder / "l'été.xml", "--body", "tête", "--output", folder / "vue é.png"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert "pip install viser" in done.stderr
    assert (folder / "vue é.png").exists()
    assert Path("torchray-demo.png").exists()
    python, statuses, _ = done.stdout.partition("# 0 2\n")
    assert statuses
    exec(python, names := {})
    assert names["mount"].body == "tête"


@pytest.mark.slow
def test_ctrl_c_ends_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TORCHRAY, "demo", "--eager", "--envs", "1", "--steps", "100000000"], **pipes) as process:
        try:
            assert "environments" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in errors


def test_help_imports_no_torch():
    script = "import sys; sys.modules['torch'] = None; import torchray_cli; torchray_cli.main(['demo', '--help'])"
    assert "--model" in python("-c", script).stdout
