import json

import numpy as np
import pytest

from tests.helpers import close
from torchray import TorchrayError, patterns

AZIMUTH, ELEVATION = [0.5, 120.25, 359.0], [-7.0, 0.0, 51.5]
LIVOX = "Time/s,Azimuth/deg,Zenith/deg\n1,0.5,97\n2,120.25,90\n3,359,38.5\n"
INTRINSICS = {
    "beam_altitude_angles": [20.5, 3.0, -21.0],
    "beam_azimuth_angles": [4.2, -1.4, -4.1],
    "lidar_origin_to_beam_origin_mm": 15.8,
}


def saved(tmp_path, content, name="my scan é.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        LIVOX,
        "\ufeff" + LIVOX.replace("\n", "\r\n"),
        LIVOX.upper().replace(",", "\t"),
        LIVOX.replace(",", ";").replace(".", ","),
        LIVOX.replace(",", "   "),
        LIVOX.replace(",", ", ").replace("\n", "\n\n,,\n"),
        "Mid-360 azimuth table, unit 7\nsaved 2026-01-01\n\n" + LIVOX,
        "sep=;\n" + LIVOX.replace(",", ";") + "# the end",
        '"Elevation (°)","Azimuth (°)",note\n"-7","0,5",a\n0,120.25,"b, c"\n51.5,359,\n',
        "# azimuth elevation\n0.5 -7\n120.25 0\n359 51.5",
        "Azimuth (deg) Elevation (deg)\n0.5 -7\n120.25 0\n359 51.5",
        "0.5,-7\n120.25,0\n359,51.5",
        "az_rad,el_rad\n" + "\n".join(f"{a},{e}" for a, e in np.radians([AZIMUTH, ELEVATION]).T),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    beams = patterns.read_angles(saved(tmp_path, text))
    assert beams.shape == (1, 1, 3)
    close(np.degrees([beams.azimuth[0, 0], beams.elevation[0, 0]]), [AZIMUTH, ELEVATION])


def test_npy_tables_and_frames(tmp_path):
    np.save(tmp_path / "scan.npy", np.radians([AZIMUTH, ELEVATION]).T.astype(np.float32))
    beams = patterns.read_angles(tmp_path / "scan.npy", unit="rad", points_per_frame=2)
    close(np.degrees(beams.elevation[:, 0]), [[-7, 0], [51.5, -7]])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no line names an azimuth"),
        ("a,b\n1,2\n", {}, "the first is 'a,b'.*add a header"),
        ("azimuth_mrad,elevation_mrad\n1,1", {}, "neither degrees nor radians"),
        ("0,0.1\n120,0.2", {}, "pass unit="),
        ("azimuth,elevation\n", {}, "no rows"),
        ("0,0\n90,0", {"unit": "rad"}, "over two turns in radians"),
        ("azimuth_deg,elevation_deg\n#DIV/0!,1\n2,3", {}, "line 2 has '#DIV/0!'"),
        ("azimuth_deg,elevation_deg\n2,3\n#N/A,1", {}, "line 3 has '#N/A'"),
        ("azimuth,elevation\n1,0.5\n", {}, "degrees or radians; pass unit="),
        (LIVOX, {"unit": "rad"}, "header says 'deg'"),
        (LIVOX.replace("120.25", "n/a"), {}, "line 3 has 'n/a' for 'azimuth/deg'; put a finite number"),
        (LIVOX.replace("2,120.25,90", "2,120.25"), {}, "line 3 has '' for 'zenith/deg'"),
        (LIVOX.replace("120.25", "120,25"), {}, "line 3 has more than 3 values"),
        (LIVOX.replace("Zenith", "Elevation"), {}, "beam 1 has elevation/deg 97 deg.*'zenith'"),
        (LIVOX.replace("Time/s", "Elevation"), {}, "more than two columns"),
        (LIVOX.partition("\n")[2], {}, "line 1 has more than 2 values.*name"),
        (LIVOX.encode("utf-16"), {}, "UTF-8"),
        (LIVOX, {"points_per_frame": 4}, "from 1 to 3; got 4"),
    ],
)
def test_malformed_tables_name_the_value_and_the_remedy(tmp_path, text, options, message):
    with pytest.raises(TorchrayError, match=f"my scan é.csv: .*{message}"):
        patterns.read_angles(saved(tmp_path, text), **options)


def test_malformed_npy_files(tmp_path):
    for table, message in (
        (np.zeros((2, 5)), r"\[beams, 2\]; got \[2, 5\]"),
        (np.array([[{}, {}]]), "no .npy array"),
        (np.array([[0, np.nan]]), "nan"),
    ):
        np.save(tmp_path / "scan.npy", table)
        with pytest.raises(TorchrayError, match=message):
            patterns.read_angles(tmp_path / "scan.npy", unit="rad")
    with pytest.raises(TorchrayError, match="no file"):
        patterns.read_angles(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    "metadata",
    [
        INTRINSICS | {"lidar_mode": "512x20", "data_format": {"pixel_shift_by_row": [12, 4, 0]}},
        {
            "beam_intrinsics": INTRINSICS,
            "lidar_data_format": {"columns_per_frame": 512, "pixel_shift_by_row": [6, -2, -6]},
        },
    ],
)
def test_ouster_beams_follow_the_makers_formula(tmp_path, metadata):
    beams = patterns.read_ouster(saved(tmp_path, "\ufeff" + json.dumps(metadata), "os.json"))
    assert beams.shape == (1, 3, 512)
    encoder, reach, arm = 2 * np.pi * (1 - beams.firing / 512), 7.0, 0.0158
    azimuth, altitude = (np.radians(INTRINSICS[f"beam_{name}_angles"])[:, None] for name in ("azimuth", "altitude"))
    x = (reach - arm) * np.cos(encoder - azimuth) * np.cos(altitude) + arm * np.cos(encoder)
    y = (reach - arm) * np.sin(encoder - azimuth) * np.cos(altitude) + arm * np.sin(encoder)
    z = (reach - arm) * np.sin(altitude) + 0 * x
    close(beams.origins + (reach - arm) * beams.directions[0], np.stack([-x, -y, z + 0.03618], -1))
    assert (np.sort(beams.firing) == np.arange(512)).all()
    assert np.abs(np.sin(beams.azimuth[0] - beams.azimuth[0, 0])).max() < 2 * np.pi / 512


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "no 'beam_altitude_angles'"),
        (json.dumps(INTRINSICS), "lidar_mode is None.*pass columns="),
        (
            json.dumps(INTRINSICS | {"lidar_mode": "512x10", "beam_azimuth_angles": [1]}),
            r"beam_azimuth_angles .* \[3\]; got \[1\]",
        ),
        (
            json.dumps(INTRINSICS | {"lidar_mode": "512x10", "beam_altitude_angles": ["a", "b", "c"]}),
            "numbers.*such as a",
        ),
        (json.dumps(INTRINSICS | {"columns_per_frame": 10**12}), "columns_per_frame .* 16384"),
    ],
)
def test_malformed_metadata(tmp_path, text, message):
    with pytest.raises(TorchrayError, match=f"os.json.*{message}"):
        patterns.read_ouster(saved(tmp_path, text, "os.json"))
