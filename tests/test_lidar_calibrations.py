"""The makers' calibrations, against the arithmetic by which their drivers turn a range into a point."""

import json
from contextlib import suppress

import mujoco
import numpy as np
import pytest
import yaml

import torchray
from tests.helpers import FLOOR, close, mj_rays, model_of, on_carrier, posed, run, wall
from tests.test_fuzzed_files import damaged, survivors
from tests.test_pattern_files import INTRINSICS, saved
from tests.test_saved_scenes import spoiled_json
from torchray import Lidar, Mount, TorchrayError, patterns

ELEVATION, OFFSET = np.array([-25, 15, 0, -10]), np.array([8, -2.5, 2.5, -8])
ROBOSENSE = "-25,8\n15,-2.5\n0,2.5\n-10,-8\n"
HESAI = "Channel,Elevation,Azimuth\n1,-25,8\n2,15,-2.5\n3,0,2.5\n4,-10,-8\n"
CHECKSUM = "0123456789abcdef" * 4
LASERS = [
    {"laser_id": i, "vert_correction": vert, "rot_correction": rot, "dist_correction": 1.2}
    | {"horiz_offset_correction": 0.026 * (-1) ** i, "vert_offset_correction": 0.2 - 0.03 * i}
    for i, (vert, rot) in enumerate([(-0.12, -0.08), (0.03, 0.05), (-0.4, 0.00001)])
]
VELODYNE = yaml.safe_dump({"lasers": LASERS, "num_lasers": 3}, default_flow_style=None)
TURNED = [0, -1, 0, 3, 1, 0, 0, -2, 0, 0, 1, 38.2, 0, 0, 0, 1]
ROOM = FLOOR + wall(2) + '<geom type="capsule" size="0.6 1" pos="-1 2 1"/><geom size="9"/>'


def points_of(beams, reach):
    """By ring and moment of firing."""
    points = reach * beams.directions[0] + (0 if beams.origins is None else beams.origins)
    return np.take_along_axis(points, np.argsort(beams.firing)[..., None], 1)


def rotor(columns):
    """Clockwise from the front, starting straight behind."""
    return np.pi + 2 * np.pi * np.arange(columns) / columns


def ring_points(elevation, offset, columns):
    """Hesai's and RoboSense's drivers add a ring's offset to the rotor's clockwise angle."""
    top_first = np.argsort(-elevation)
    up, around = np.radians(elevation[top_first, None]), rotor(columns) + np.radians(offset[top_first, None])
    return np.stack([np.cos(up) * np.cos(around), -np.cos(up) * np.sin(around), np.sin(up) + 0 * around], -1)


@pytest.mark.parametrize(
    "text",
    [
        HESAI,
        ROBOSENSE,
        " " + ROBOSENSE.replace("\n", "\t\r\n").rstrip(),
        ROBOSENSE.replace(",", ";").replace(".", ","),
        ROBOSENSE.replace(",", "  "),
        "vertical angle,horizontal angle\n" + ROBOSENSE,
        HESAI.replace("Channel", "Laser id").replace("\n", "\r"),
        "\ufeff" + HESAI.upper().replace(",", "\t"),
        f"EEFF,1,1\n{HESAI}{CHECKSUM}",
        f"{HESAI}{CHECKSUM},,\n\n".replace("\n", "\r\n"),
        "elevation,azimuth,laser\n"
        + "".join(f"{row},{i}\n" for i, row in enumerate(ROBOSENSE.split()))
        + f",,{CHECKSUM}",
        f"Vertical angles, unit 7\n2026\n\n{HESAI}{CHECKSUM},,".replace(",", ";").replace(".", ","),
        "azimuth_rad,elevation_rad\n" + "\n".join(f"{a},{e}" for a, e in np.radians([OFFSET, ELEVATION]).T),
    ],
)
def test_a_table_of_rings_is_a_full_turn_and_asks_for_its_columns(tmp_path, text):
    file = saved(tmp_path, text)
    close(points_of(patterns.read_angles(file, columns=100), 1), ring_points(ELEVATION, OFFSET, 100), 1e-12)
    with pytest.raises(TorchrayError, match=r"4 rows could be the rings.*pass columns=.*points_per_frame=4"):
        patterns.read_angles(file)


@pytest.mark.parametrize("seed", range(8))
def test_any_rings_line_up_as_a_panorama(tmp_path, seed):
    rng = np.random.default_rng(seed)
    elevation, offset, columns = rng.uniform(-90, 90, 20), rng.uniform(-360, 360, 20), int(rng.integers(1, 300))
    rows = "".join(f"{i},{e},{a}\n" for i, (e, a) in enumerate(zip(elevation, offset, strict=True)))
    file = saved(tmp_path, "Channel,Elevation,Azimuth\n" + rows)
    beams = patterns.read_angles(file, columns=columns)
    close(points_of(beams, 1), ring_points(elevation, offset, columns), 1e-12)
    close(beams.azimuth, patterns.spinning(elevations_deg=[0], columns=columns).azimuth, np.pi / columns + 1e-9)
    with pytest.raises(TorchrayError, match="pass columns="):
        patterns.read_angles(file)


@pytest.mark.parametrize(
    "text", ["-15\n15.5\n1\n", '"-15",\r\n"15.5",\r\n"1",', "Elevation\n-15\n15.5\n1", "ring;elev\n0;-15\n1;15,5\n2;1"]
)
def test_elevations_alone(tmp_path, text):
    beams = patterns.read_angles(saved(tmp_path, text), columns=12)
    close(beams.directions, patterns.spinning(elevations_deg=[15.5, 1, -15], columns=12).directions, 1e-12)
    with pytest.raises(TorchrayError, match="3 rings; pass columns="):
        patterns.read_angles(saved(tmp_path, text), points_per_frame=3)


@pytest.mark.parametrize(
    ("text", "options", "azimuth"),
    [
        (HESAI, {"points_per_frame": 4}, OFFSET),
        (ROBOSENSE, {"points_per_frame": 4}, ELEVATION),
        ("ring,azimuth,elevation\n0,-5,10\n0,5,10\n1,-5,0\n1,5,0", {}, [-5, 5, -5, 5]),
        ("azimuth,elevation\n-10,-5\n0,-5\n10,-5", {}, [-10, 0, 10]),
        ("bearing,azimuth,elevation\n1,-50,-5\n2,0,5\n3,50,15", {}, [-50, 0, 50]),
        ("\n".join(f"{i / 10},{i / 20}" for i in range(300)), {}, np.arange(300) / 10),
    ],
)
def test_single_beams_are_still_a_scan(tmp_path, text, options, azimuth):
    close(np.degrees(patterns.read_angles(saved(tmp_path, text), **options).azimuth[0, 0]), azimuth)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HESAI, {"points_per_frame": 4}, "not both"),
        (HESAI, {"columns": 0}, "columns must be a whole number of at least 1"),
        (HESAI, {"columns": 10**12}, "rays, and the limit is"),
        (HESAI.replace("3,0,2.5", CHECKSUM), {}, "line 4 has '' for 'azimuth'"),
        (HESAI.replace("Azimuth", "Offset"), {}, "no line names an azimuth"),
        ("Vertical angles of unit 7\n" + ROBOSENSE, {}, "no line names an azimuth"),
        (HESAI.partition("\n")[2], {}, "more than 2 values.*name"),
        ("-15,5\n-5,5\n15,25", {}, "one elevation with a decimal comma"),
        ("\n".join(f"{i + 1},{15.5 - i}" for i in range(32)), {}, "may number the rings"),
        ("Time/s,Azimuth/deg,Zenith/deg\n" + "".join(f"{i},{i},80\n" for i in range(300)), {}, "likely a scan"),
        ("0,-15\n1,0\n0,15", {}, "may not be the elevation; add the header"),
        ("-14,9782\n12,981", {}, "angle of 9782 is over a turn"),
        (b"\xee\xff\x01\x05\x80", {}, "Hesai's binary correction"),
        ("-15,n/a\n-5,8\n15,-8", {}, "line 1 has 'n/a' for 'column 2'"),
        ("n/a,8\n-5,8\n15,-8", {}, "line 1 has 'n/a' for 'column 1'"),
        ("-15\n13,5", {}, "line 2 has more than 1 value:"),
        ("-0.2,0\n0.3,0", {}, "pass unit="),
        ("10,0\n" * 1025, {}, "1,025 rings, and the limit is 1024"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_rings_that_cannot_be_read(tmp_path, text, options, message):
    with pytest.raises(TorchrayError, match=message):
        patterns.read_angles(saved(tmp_path, text), **{"columns": 10} | options)


def test_a_npy_file_is_never_rings(tmp_path):
    np.save(tmp_path / "scan.npy", np.c_[OFFSET, ELEVATION])
    close(np.degrees(patterns.read_angles(tmp_path / "scan.npy").elevation[0, 0]), ELEVATION)
    with pytest.raises(TorchrayError, match="leave out `columns`"):
        patterns.read_angles(tmp_path / "scan.npy", columns=10)


def velodyne_points(reach, columns):
    rings = []
    for laser in sorted(LASERS, key=lambda laser: -laser["vert_correction"]):
        around, up = rotor(columns) - laser["rot_correction"], laser["vert_correction"]
        across, raised = laser["horiz_offset_correction"], laser["vert_offset_correction"]
        level, height = reach * np.cos(up) - raised * np.sin(up), reach * np.sin(up) + raised * np.cos(up)
        right, ahead = (
            level * np.sin(around) - across * np.cos(around),
            level * np.cos(around) + across * np.sin(around),
        )
        rings.append(np.stack([ahead, -right, np.full(columns, height)], -1))
    return np.array(rings)


@pytest.mark.parametrize(
    "text",
    [
        VELODYNE,
        "\ufeff# HDL-64E, unit 7\n\n" + VELODYNE.upper().replace("\n", "\r\n"),
        "%YAML:1.0\n" + yaml.safe_dump({"lasers": LASERS[::-1]}).replace("1.0e-05", "1e-05"),
    ],
)
def test_velodyne(tmp_path, text):
    file = saved(tmp_path, text, "my unit é.YML")
    for reach in (0, 7):
        close(points_of(patterns.read_angles(file, columns=90), reach), velodyne_points(reach, 90), 1e-12)
    with pytest.raises(TorchrayError, match="3 rings; pass columns="):
        patterns.read_angles(file)


def test_a_velodyne_sees_what_mj_ray_does_and_lasts_through_a_config(tmp_path):
    scene, beams = on_carrier(ROOM), patterns.read_angles(saved(tmp_path, VELODYNE, "unit.yaml"), columns=45)
    config = torchray.Pipeline(Lidar(scene, Mount("carrier"), beams, max_distance=20), num_envs=1).config()
    ranges = run(torchray.from_config(json.loads(json.dumps(config)), scene), posed([(0, 0, 1)]))["range"][0]
    data = mujoco.MjData(model := model_of(ROOM))
    mujoco.mj_forward(model, data)
    starts, ends = (velodyne_points(reach, 45).reshape(-1, 3) for reach in (0, 1))
    expected = mj_rays(model, data, np.add(starts, (0, 0, 1)), ends - starts)[0]
    close(np.take_along_axis(ranges.numpy(), np.argsort(beams.firing), 1).ravel(), expected, 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image_width: 640", "no list of 'lasers'"),
        (VELODYNE.replace("num_lasers: 3", "num_lasers: 16"), "num_lasers is 16, but it lists 3"),
        (VELODYNE.replace("-0.4", "-24"), "vert_correction in entry 3 of lasers is -24.*radians"),
        (VELODYNE.replace("0.026", "2.6"), "horiz_offset_correction in entry 1 .*metres"),
        (VELODYNE.replace("rot_correction", "rot"), "rot_correction in entry 1 of lasers must be a finite number"),
        (VELODYNE[:-30], "not YAML.*line"),
        ("lasers: [1, 2]", "entry 1 of lasers must have fields"),
        ("lasers: &all [*all]", "recursive"),
        ("lasers: [" + "{}," * 1025 + "]", "1,025 lasers, and the limit is 1024"),
        ("#" * (2**20 + 1), "bytes, and the limit is 1,048,576"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_velodyne_files(tmp_path, text, message):
    with pytest.raises(TorchrayError, match=f"unit.yaml.*{message}"):
        patterns.read_angles(saved(tmp_path, text, "unit.yaml"), columns=10)


def ouster(tmp_path, metadata, **options):
    return patterns.read_ouster(saved(tmp_path, json.dumps(metadata), "os é.json"), **options)


def legacy(rings, **fields):
    rng = np.random.default_rng(rings)
    angles = {"beam_altitude_angles": np.linspace(20, -21, rings), "beam_azimuth_angles": rng.uniform(-4, 4, rings)}
    return {"lidar_mode": "512x10"} | {name: values.tolist() for name, values in angles.items()} | fields


def data_format(rings, **fields):
    shifts = [(7 * ring) % 11 - 5 for ring in range(rings)]
    return {"columns_per_frame": 512, "pixels_per_column": rings, "pixel_shift_by_row": shifts} | fields


PADDED = legacy(64, prod_line="OS-1-16-A0", lidar_mode="1024x10")
for name in ("beam_altitude_angles", "beam_azimuth_angles"):
    PADDED[name] = [angle * (ring % 4 == 3) for ring, angle in enumerate(PADDED[name])]


@pytest.mark.parametrize(
    "metadata",
    [
        legacy(64),
        legacy(64, prod_line="OS-1-64", lidar_mode="2048x10"),
        legacy(128, prod_line="OS-0-128", lidar_mode="1024x20"),
        legacy(32, prod_line="OS-2-32-U", lidar_to_sensor_transform=TURNED),
        legacy(32, prod_line="OS-1-32-U", data_format=data_format(32), lidar_origin_to_beam_origin_mm=14.0),
        legacy(32, prod_line="OS-1-32-U", data_format=data_format(32, column_window=[128, 383])),
        legacy(32, prod_line="OS-1-32-U", data_format=data_format(32, column_window=[400, 30])),
        legacy(32, prod_line="OS-DOME-32", beam_to_lidar_transform=[1, 0, 0, 9, 0, 1, 0, 0, 0, 0, 1, 25, 0, 0, 0, 1]),
    ],
)
def test_ouster_metadata_as_its_sdk_reads_it(tmp_path, metadata):
    core = pytest.importorskip("ouster.sdk.core", reason="ouster-sdk is not installed")
    info, beams = core.SensorInfo(json.dumps(metadata)), ouster(tmp_path, metadata)
    first, last = info.format.column_window
    window = (first + np.arange((last - first) % info.w + 1)) % info.w
    arm = np.hypot(*info.beam_to_lidar_transform[[0, 2], 3]) / 1000
    for reach in (1, 50):
        points = core.XYZLut(info)(np.full((info.h, info.w), 1000 * reach, np.uint32))[:, window]
        expected = [np.roll(ring, shift, 0) for ring, shift in zip(points, info.format.pixel_shift_by_row, strict=True)]
        close(beams.origins + (reach - arm) * beams.directions[0], expected, 1e-9)
    if len(window) == info.w:
        close(beams.firing, core.destagger(info, np.indices((info.h, info.w), np.uint32)[1]), 0)


@pytest.mark.parametrize(
    ("window", "columns", "fired"),
    [
        ([128, 383], 512, np.r_[128:384]),
        ([500, 9], 512, np.r_[:10, 500:512]),
        ([7, 7], 512, [7]),
        ([100, 99], 512, np.r_[:512]),
        ([128, 383], 1024, np.r_[256:768]),
    ],
)
def test_only_an_ousters_window_fires(tmp_path, window, columns, fired):
    whole = ouster(tmp_path, legacy(2, data_format=data_format(2)), columns=columns)
    part = ouster(tmp_path, legacy(2, data_format=data_format(2, column_window=window)), columns=columns)
    close(points_of(part, 3), points_of(whole, 3)[:, fired], 1e-12)
    options = {"max_distance": 20, "outputs": ["range", "time"], "sweep": 1.0, "num_envs": 1}
    scan = run(Lidar(on_carrier(ROOM), Mount("carrier"), part, **options), posed([(0, 0, 1)]))
    assert scan["valid"].sum() == 2 * len(fired)
    close(scan["time"][0].sort().values, 1 - (max(fired) - np.array(fired)) / columns)


def test_an_ousters_unused_rows_are_left_out(tmp_path):
    beams = ouster(tmp_path, PADDED)
    close(np.degrees(beams.elevation[0, :, 0]), PADDED["beam_altitude_angles"][3::4])
    one_level = legacy(2, beam_altitude_angles=[0, -5], beam_azimuth_angles=[0, 0])
    assert (beams.shape, ouster(tmp_path, one_level).shape) == ((1, 16, 1024), (1, 2, 512))
    with pytest.raises(TorchrayError, match="OS-1-16 has 16 beams, and it has angles for 64"):
        ouster(tmp_path, legacy(64, prod_line="OS-1-16-A0"))


@pytest.mark.parametrize(
    ("line", "arm"), [("OS-0-64", 27.67), ("OS-1-64", 15.806), ("OS-2-64", 13.762), (None, 12.163)]
)
def test_what_old_firmware_leaves_out(tmp_path, line, arm):
    beams = ouster(tmp_path, legacy(64, prod_line=line, lidar_mode="1024x10"))
    close(np.linalg.norm(beams.origins[..., :2], axis=-1), arm / 1000, 1e-12)
    close(beams.firing.argmin(1), [18, 12, 6, 0] * 16, 0)


def test_whole_numbers_written_as_decimals(tmp_path):
    metadata = legacy(4, data_format=data_format(4, column_window=[10, 99]))
    decimals = ouster(tmp_path, json.loads(json.dumps(metadata), parse_int=float))
    close(decimals.directions, ouster(tmp_path, metadata).directions, 0)


def test_an_ouster_with_angles_for_each_pixel(tmp_path):
    angles = {"beam_altitude_angles": [[9, 10, 9], [-1, 0, -1]], "beam_azimuth_angles": [[20, 0, -20]] * 2}
    beams = ouster(tmp_path, angles | {"lidar_to_sensor_transform": np.eye(4).ravel().tolist()})
    close(np.degrees([beams.elevation[0], beams.azimuth[0]]), list(angles.values()))


def test_a_window_outside_the_turn(tmp_path):
    with pytest.raises(TorchrayError, match="column_window must be a whole number from 0 to 511; got 512"):
        ouster(tmp_path, legacy(2, data_format=data_format(2, column_window=[0, 512])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["hesai.csv", "robosense.csv", "column.csv", "bytes.yaml", "values.yaml", "os.json"])
def test_damaged_calibrations_are_refused_or_usable(tmp_path, kind):
    rng = np.random.default_rng(0)
    metadata = INTRINSICS | {"prod_line": "OS-1-3", "data_format": data_format(3, column_window=[500, 9])}
    texts = {"hesai.csv": f"EEFF,1,1\n{HESAI}{CHECKSUM}", "robosense.csv": ROBOSENSE, "column.csv": "-15\n15.5\n1\n"}
    contents = damaged(texts.get(kind, VELODYNE).encode(), 300)
    if kind in ("values.yaml", "os.json"):
        whole = metadata if kind == "os.json" else yaml.safe_load(VELODYNE)
        contents = (json.dumps(spoiled_json(whole, rng)).encode() for _ in range(300))

    def read(file):
        if kind == "os.json":
            return patterns.read_ouster(file)
        with suppress(TorchrayError):
            patterns.read_angles(file)
        return patterns.read_angles(file, columns=8)

    results = survivors(tmp_path / kind, contents, read)
    assert 0 < len(results) < 300
    assert all(np.isfinite(points_of(beams, 1)).all() for beams in results)
