"""Maps from files as people save them, against closed forms and mj_ray."""

import json
import pickle
import re
import struct
import sys

import mujoco
import numpy as np
import pytest
import torch
from PIL import Image

import torchray
from tests import zoo
from tests.helpers import about, close, floats, mj_rays, model_of
from tests.scene_files import POLYGONS, saved
from tests.zoo import ELL_FACES, ELL_VERTICES
from torchray import TorchrayError, UnsupportedError, limits

APPROXIMATE = ["raycast.native_geometry"]
OBJ = zoo.obj_text(ELL_VERTICES, ELL_FACES)
HEIGHTS = np.array([[0, 10, 20, 250], [30, 200, 50, 60], [7, 80, 90, 100]])


@pytest.fixture
def trimesh():
    return pytest.importorskip("trimesh", reason="trimesh is not installed")


def load(source, /, **options):
    layout = {"source": torch.eye(7)[None, 3], "bodies": ["base"], "quat_order": "wxyz"}
    return torchray.backends.create("static_map", **{"map": source, "scale": 1, "up": "z"} | layout | options)


def distances(backend, origins, directions, **options):
    cast = torchray.RayCast(backend.scene, max_distance=20, allow_approximate=APPROXIMATE, **options)
    rays = (
        ray.expand(backend.num_envs, -1, -1) for ray in torch.broadcast_tensors(floats(origins), floats(directions))
    )
    return cast(backend.poses().update(dict(zip(("origins", "directions"), rays, strict=True))))["distance"].numpy()


def reference(world, rest=""):
    model = model_of(world, rest)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    distance = mj_rays(model, data, *zoo.rays(), max_distance=20)[0]
    assert (distance < 20).sum() > 100
    return distance


def ell(frame='pos="0 0 0"', unit=(1, 1, 1)):
    """The prism as two of MuJoCo's boxes."""
    boxes = (((1, 0.5, 0.5), (1, 0.5, 0.5)), ((0.5, 1, 0.5), (0.5, 1, 0.5)))
    words = [[" ".join(map(str, np.multiply(each, unit))) for each in box] for box in boxes]
    geoms = "".join(f'<geom type="box" pos="{pos}" size="{size.replace("-", "")}"/>' for pos, size in words)
    return f"<body {frame}>{geoms}</body>"


def is_the_prism(backend, world=None):
    close(distances(backend, *zoo.rays(), cull_backfaces=True)[0], reference(world or ell()), 1e-4)


def ply(faces, *, binary=False, comment="made by hand"):
    header = (
        f"ply\nformat {'binary_little_endian' if binary else 'ascii'} 1.0\ncomment {comment}\nelement vertex 12\n"
        "property float x\nproperty float y\nproperty float z\n"
        + (f"element face {len(faces)}\nproperty list uchar int vertex_indices\n" if len(faces) else "")
        + "end_header\n"
    ).encode("cp1252")
    if binary:
        packed = (struct.pack(f"<B{len(face)}i", len(face), *face) for face in faces)
        return header + ELL_VERTICES.astype("<f4").tobytes() + b"".join(packed)
    rows = [*ELL_VERTICES, *([len(face), *face] for face in faces)]
    return header + "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()


def ascii_stl(faces=ELL_FACES, name="part"):
    corners = ("".join(f"   vertex {x:e} {y:e} {z:e}\n" for x, y, z in ELL_VERTICES[face]) for face in faces)
    facets = "".join(f" facet normal 0 0 0\n  outer loop\n{each}  endloop\n endfacet\n" for each in corners)
    return f"solid {name}\n{facets}endsolid {name}\n"


def binary_stl(header=b"solid, says this binary file from Z\xfcrich"):
    facets = (bytes(12) + ELL_VERTICES[face].astype("<f4").tobytes() + bytes(2) for face in ELL_FACES)
    return header.ljust(80) + struct.pack("<I", len(ELL_FACES)) + b"".join(facets)


def gltf(folder, nodes=({"mesh": 0},), uri="my%20d%C3%A9cor.bin", **changes):
    data = ELL_VERTICES.astype("<f4").tobytes() + ELL_FACES.astype("<u2").tobytes()
    saved(folder / "my décor.bin", data)
    children = {child for node in nodes for child in node.get("children", ())}
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [i for i in range(len(nodes)) if i not in children]}],
        "nodes": list(nodes),
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}],
        "textures": [{"source": 0}],
        "images": [{"uri": "missing.png"}],
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "count": 12, "type": "VEC3"},
            {"bufferView": 1, "componentType": 5123, "count": ELL_FACES.size, "type": "SCALAR"},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": 144}, {"buffer": 0, "byteOffset": 144, "byteLength": 120}],
        "buffers": [{"uri": uri, "byteLength": len(data)}],
    } | changes


OBJS = {
    "plain": OBJ,
    "BOM and CRLF": "\ufeff" + OBJ.replace("\n", "\r\n"),
    "tabs, indents and comments": OBJ.replace(" ", "\t").replace("\n", " # note\n  "),
    "Windows-1252 and a missing material": ("# décor\nmtllib lost.mtl\nusemtl é\n" + OBJ).encode("cp1252"),
    "quads and concave polygons": zoo.obj_text(ELL_VERTICES, POLYGONS),
    "continued lines": OBJ.replace("f ", "f \\\n").rstrip(),
    "relative indices, colours and normals": "".join(
        "o part\n" + "".join(f"v {x} {y} {z} 1 0 0\n" for x, y, z in corners) + "vn 0 0 1\nf -3//1 -2//1 -1//1\n"
        for corners in ELL_VERTICES[ELL_FACES]
    ),
}
OTHERS = {
    "ascii.stl": ascii_stl(),
    "two solids.stl": ascii_stl(ELL_FACES[:5], "loop vertex 1") + ascii_stl(ELL_FACES[5:]),
    "BOM and CRLF.stl": "\ufeff" + ascii_stl().upper().replace("\n", "\r\n"),
    "accent.stl": ascii_stl(name="décor").encode("cp1252"),
    "binary.STL": binary_stl(),
    "ascii.ply": ply(ELL_FACES),
    "BOM and CRLF.PLY": b"\xef\xbb\xbf" + ply(ELL_FACES).replace(b"\n", b"\r\n"),
    "CR and blank lines.ply": b"\r" + ply(ELL_FACES).replace(b"\n", b"\r \r"),
    "undeclared colours.ply": ply(POLYGONS).replace(b".0\n", b".0 255\n").replace(b"1.0 255\ncomment", b"1.0\ncomment"),
    "polygons.ply": ply(POLYGONS),
    "binary.ply": ply(ELL_FACES, binary=True, comment="décor"),
}


@pytest.mark.parametrize("form", OBJS)
def test_obj_files(tmp_path, form):
    is_the_prism(load(str(saved(tmp_path / "Salle d'été 2.OBJ", OBJS[form]))))


@pytest.mark.parametrize("name", OTHERS)
def test_stl_and_ply_files(tmp_path, trimesh, name):
    is_the_prism(load(saved(tmp_path / name, OTHERS[name])))


@pytest.mark.parametrize("suffix", ["obj", "stl", "ply", "glb", "gltf"])
def test_what_trimesh_exports(tmp_path, trimesh, suffix):
    trimesh.Trimesh(ELL_VERTICES, ELL_FACES).export(tmp_path / f"map.{suffix}")
    is_the_prism(load(tmp_path / f"map.{suffix}"))


@pytest.mark.parametrize("binary", [False, True])
def test_a_ply_file_of_one_concave_face(tmp_path, trimesh, binary):
    backend = load(saved(tmp_path / "floor.ply", ply(POLYGONS[1:2], binary=binary)))
    close(distances(backend, [(0.5, 1.5, 5), (1.2, 1.2, 5)], (0, 0, -1)), [4, 20])


def test_gltf_nodes_nest_repeat_and_mirror(tmp_path, trimesh):
    nodes = [
        {"translation": [0.5, -1, 0], "rotation": np.roll(about("z", 30), -1).tolist(), "children": [1]},
        {"mesh": 0, "scale": [0.5, 0.4, 0.3]},
        {"mesh": 0, "matrix": [-1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, -1, 1]},
    ]
    file = saved(tmp_path / "map.gltf", "\ufeff" + json.dumps(gltf(tmp_path, nodes)))
    is_the_prism(load(file), ell('pos="0.5 -1 0" euler="0 0 30"', (0.5, 0.4, 0.3)) + ell('pos="0 0 -1"', (-1, 1, 1)))


def test_a_gltf_node_with_a_camera_keeps_its_mesh_and_its_children(tmp_path, trimesh):
    nodes = [{"camera": 0, "mesh": 0, "translation": [0, 0, -1], "children": [1]}, {"mesh": 0, "scale": [-1, 1, 1]}]
    cameras = [{"type": "perspective", "perspective": {"aspectRatio": 1, "yfov": 1, "znear": 0.1}}]
    file = saved(tmp_path / "map.gltf", json.dumps(gltf(tmp_path, nodes, cameras=cameras)))
    is_the_prism(load(file), ell('pos="0 0 -1"') + ell('pos="0 0 -1"', (-1, 1, 1)))


def test_scale_up_axis_and_placement_of_a_surveyed_map(tmp_path):
    x, y, z = ELL_VERTICES.T
    file = saved(tmp_path / "map.obj", zoo.obj_text(100 * np.c_[x + 5e6 + 0.123, z, -y], ELL_FACES))
    backend = load(file, scale=0.01, up="y", pos=(1, -5e6 - 0.123, -0.5), quat=about("z", 90))
    is_the_prism(backend, ell('pos="1 0 -0.5" euler="0 0 90"'))


def test_the_first_candidate_in_a_supported_format_is_taken(tmp_path):
    obj, npy = saved(tmp_path / "b.obj", OBJ), tmp_path / "c.npy"
    np.save(npy, HEIGHTS)
    candidates = [tmp_path / "a.fbx", npy, obj, tmp_path / "d.stl"]
    assert load(candidates).file == obj
    assert load(candidates, cell_size=1).file == npy
    with pytest.raises(UnsupportedError, match=r"a\.fbx, .*c\.npy\. Meshes .*\.obj .*height maps need one"):
        load(candidates[:2])
    with pytest.raises(TorchrayError, match=r"d\.stl: no file has"):
        load(candidates[::-1])


def height_map(folder, form):
    """The map, and its unit in those of HEIGHTS."""
    if form in ("array", "tensor", "list"):
        return {"array": HEIGHTS, "tensor": torch.tensor(HEIGHTS), "list": HEIGHTS.tolist()}[form], 1
    file, unit = folder / form, 257 if "16" in form else 1
    if form.endswith("npy"):
        np.save(file, np.asfortranarray(HEIGHTS, ">f4"))
        return file, 1
    dtype = np.uint16 if "16" in form else np.float32 if "float" in form else np.uint8
    image = Image.fromarray((HEIGHTS[::-1] * unit).astype(dtype))
    (image.convert(file.stem) if file.stem in ("RGB", "RGBA", "P") else image).save(file)
    return file, unit


@pytest.mark.parametrize(
    "form",
    ["array", "tensor", "list", "h.npy", "8.PNG", "16.png", "16.tif", "float.tiff", "RGB.bmp", "RGBA.png", "P.png"],
)
def test_height_maps_agree_with_mujocos_from_an_image(tmp_path, form):
    Image.fromarray(HEIGHTS[::-1].astype(np.uint8)).save(tmp_path / "theirs.png")
    asset = f'<asset><hfield name="h" file="{tmp_path}/theirs.png" size="1.5 0.7 1 0.1"/></asset>'
    expected = reference('<geom type="hfield" hfield="h" pos="0.2 0 -0.5" euler="0 0 30"/>', asset)
    source, unit = height_map(tmp_path, form)
    backend = load(source, scale=1 / 250 / unit, cell_size=(1, 0.7), pos=(0.2, 0, -0.5), quat=about("z", 30))
    close(distances(backend, *zoo.rays())[0], expected, 1e-4)


def test_a_16_bit_image_keeps_its_low_bits(tmp_path):
    Image.fromarray(np.array([[65535, 65534], [1, 300]], np.uint16)).save(tmp_path / "h.png")
    close(load(tmp_path / "h.png", cell_size=1).scene.surface[0].heights, [[1, 300], [65535, 65534]])


def test_proxies_ride_on_their_bodies(tmp_path):
    configuration = """[{"body": "leg", "shape": "capsule", "size": [0.2, 0.5], "pos": [0, 0, -0.5], "name": "shin"},
        {"body": "base", "shape": "box", "size": [0.5, 0.3, 0.2], "quat": [0.8, 0.6, 0, 0], "group": 2},
        {"body": "world", "shape": "sphere", "size": 0.4, "pos": [-1, 0, 0]}]"""
    source = floats([[-1, -1, 1, 0, 0.6, 0, 0.8], [0, 0, 0, 0, 0, 0, 1], [1, -1, 0, 0, 0, 0.6, 0.8]])
    layout = {"source": source, "bodies": ["leg", "world", "base"], "quat_order": "xyzw"}
    backend = load(saved(tmp_path / "map.obj", OBJ), proxies=json.loads(configuration), **layout)
    world = """<geom size="0.4" pos="-1 0 0"/>
        <body pos="-1 -1 1" quat="0.8 0 0.6 0"><geom type="capsule" size="0.2 0.5" pos="0 0 -0.5"/></body>
        <body pos="1 -1 0" quat="0.8 0 0 0.6"><geom type="box" size="0.5 0.3 0.2" quat="0.8 0.6 0 0"/></body>"""
    is_the_prism(backend, ell() + world)
    assert backend.scene.geom_names == ("map", "shin", "", "")
    assert backend.scene.select(groups=2).selected.tolist() == [False, False, True, False]
    assert backend.capabilities["raycast.geom_id"].support == "unsupported"
    with pytest.raises(UnsupportedError, match="proxy"):
        torchray.RayCast(backend.scene, max_distance=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "scale must be above 0"),
        ({"scale": None}, "give scale"),
        ({"up": "y"}, "up must be 'z'"),
        ({"cell_size": None}, "give cell_size"),
        ({"cell_size": (1, -1)}, "cell_size must be above 0"),
        ({"map": []}, "map must be a path"),
        ({"map": None}, "map must be a path"),
        ({"map": np.zeros(5)}, r"map must have the shape \[rows, columns\]"),
        ({"map": [[0, 1], [np.nan, 0]]}, r"map\[1, 0\] is nan"),
        ({"proxies": {"body": "base", "shape": "sphere"}}, "list of dicts"),
        ({"proxies": [{"body": "base", "shape": "sphere", "radius": 1}]}, r"proxies\[0\] must be a dict .* size"),
        ({"proxies": [{"body": "bass", "shape": "sphere", "size": 1}]}, r"proxies\[0\]: .*nearest are 'base'"),
        ({"proxies": [{"body": "base", "shape": "box", "size": 1}]}, r"proxies\[0\]: size must be the box's"),
        ({"proxies": [{"body": "base", "shape": "cone"}]}, r"proxies\[0\]: .*'capsule'"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(TorchrayError, match=message):
        load(HEIGHTS, **{"cell_size": 1} | options)


@pytest.mark.parametrize("missing", ["scale", "up"])
def test_scale_and_up_have_no_default(tmp_path, missing):
    with pytest.raises(TorchrayError, match=f"give {missing}="):
        load(saved(tmp_path / "map.obj", OBJ), **{missing: None})


REFUSED = {
    "points.ply": (ply([]), "points but no faces"),
    "points.obj": (OBJ.partition("f")[0], "points but no faces"),
    "cut face.obj": (OBJ + "f 1 2", "fewer than 3 corners"),
    "lost vertex.obj": (OBJ + "f 1 2 13", "not among the 12"),
    "from zero.obj": (OBJ + "f 0 1 2", "not among the 12"),
    "commas.obj": (OBJ.replace(".", ","), "'v 0,0 0,0 0,0' must hold three numbers"),
    "nan.obj": (OBJ.replace("2.0", "nan"), "must be finite"),
    "huge.obj": (OBJ.replace("2.0", "1e30"), "lengths are in metres"),
    "second solid cut.stl": (ascii_stl() + ascii_stl()[:400], "cut short"),
    "cut at a line.ply": (ply(ELL_FACES).rpartition(b"\n3 ")[0], "fewer than its 20 rows of face"),
    "cut in a line.ply": (ply(POLYGONS).rpartition(b" ")[0], "fewer than its 8 rows of face"),
    "wide.obj": (OBJ.encode("utf-16"), "not UTF-8"),
    "a row too many.ply": (ply(ELL_FACES) + b"3 0 1 2", "more rows than its header"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_mesh_that_cannot_be_used_says_why(tmp_path, trimesh, name):
    with pytest.raises(TorchrayError, match=f"{name}: .*{REFUSED[name][1]}"):
        load(saved(tmp_path / name, REFUSED[name][0]))


def test_gltf_that_would_be_misread_or_fetched_is_refused(tmp_path, trimesh):
    fans = [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 6}]}]
    for changes, message in (
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "uses KHR_draco_mesh_compression"),
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "uses EXT_mesh_gpu_instancing"),
        ({"meshes": fans}, "kind 'triangle fans'"),
        ({"nodes": [{"mesh": 0, "skin": 0}]}, "kind 'skinned mesh'"),
        ({"accessors": [{"count": 12}] * 2}, "kind 'sparse or empty accessors"),
        ({"nodes": [{"children": [1]}, {"children": [2]}, {"mesh": 0, "children": [1]}]}, "its own ancestor"),
        ({"uri": (tmp_path / "my décor.bin").as_uri()}, "nothing is fetched"),
        ({"uri": f"../{tmp_path.name}/my décor.bin"}, "not in its folder"),
        ({"uri": "lost.bin"}, "lost.bin: no file has"),
    ):
        with pytest.raises(TorchrayError, match=f"map.gltf: .*{message}"):
            load(saved(tmp_path / "map.gltf", json.dumps(gltf(tmp_path, **changes))))


MESHES = ["a.stl", "b.stl", "a.ply", "b.ply", "a.glb", "a.gltf"]
ROUNDS = 60
HEIGHT_MAPS = ["h.npy", "16.png", "8.tif"]


def sample(folder, name, trimesh):
    if name not in (*MESHES, "a.obj"):
        return height_map(folder, name)[0].read_bytes()
    return {
        "a.obj": OBJS["quads and concave polygons"].encode(),
        "a.stl": ascii_stl().encode(),
        "b.stl": binary_stl(),
        "a.ply": ply(POLYGONS),
        "b.ply": ply(ELL_FACES, binary=True),
        "a.glb": trimesh.Trimesh(ELL_VERTICES, ELL_FACES).export(file_type="glb"),
        "a.gltf": json.dumps(gltf(folder)).encode(),
    }[name]


def mutated(whole, random):
    """A few bytes changed, a span lost or repeated, or a number replaced."""
    start, numbers = random.integers(len(whole)), list(re.finditer(rb"\d+", whole))
    end, kind = start + random.integers(1, 40), random.integers(4)
    if kind == 0 and numbers:
        number = numbers[random.integers(len(numbers))]
        other = random.choice([b"0", b"1", b"-1", b"7", b"4000000000", b"1e39", b"nan"])
        return whole[: number.start()] + other + whole[number.end() :]
    if kind == 1:
        return whole[:start] + whole[start:end] * random.choice([0, 2]) + whole[end:]
    changed = np.frombuffer(whole, np.uint8).copy()
    changed[random.integers(len(whole), size=kind + 1)] = random.integers(256, size=kind + 1)
    return changed.tobytes()[: start if random.random() < 0.2 else None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.obj", *MESHES, *HEIGHT_MAPS, "RGB.bmp", "8.jpg"])
@pytest.mark.slow
def test_a_mutated_file_gives_a_map_or_names_itself(tmp_path, trimesh, name):
    whole, random, refusals = sample(tmp_path, name, trimesh), np.random.default_rng(0), []
    options = {} if name in ("a.obj", *MESHES) else {"cell_size": 1}
    for _ in range(ROUNDS):
        try:
            backend = load(saved(tmp_path / name, mutated(whole, random)), **options)
        except TorchrayError as error:
            refusals.append(str(error))
        else:
            assert np.isfinite(distances(backend, *zoo.rays(16))).all()
    assert 0 < len(refusals) < ROUNDS
    assert [message for message in refusals if name not in message] == []


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", [*MESHES, *HEIGHT_MAPS])
def test_empty_cut_and_corrupt_files_are_named(tmp_path, trimesh, name):
    whole, is_heights = sample(tmp_path, name, trimesh), name in HEIGHT_MAPS
    # The last bytes of a PNG are checksums, which hold no heights.
    cuts = range(0, len(whole) - {"16.png": 24, "a.stl": 6, "a.ply": 3}.get(name, 0), 1 + len(whole) // 60)
    for content in (np.random.default_rng(0).bytes(500), *(whole[:cut] for cut in cuts)):
        with pytest.raises(TorchrayError, match=f"cannot read .*{name}"):
            load(saved(tmp_path / name, content), cell_size=1 if is_heights else None)


def test_images_without_one_height_a_pixel_are_refused(tmp_path):
    cv2 = pytest.importorskip("cv2", reason="OpenCV, which writes 16-bit colour, is not installed")
    Image.new("RGB", (4, 4), (1, 2, 3)).save(tmp_path / "colour.png")
    Image.new("LA", (4, 4), (9, 0)).save(tmp_path / "transparent.png")
    Image.new("L", (4, 1)).save(tmp_path / "2 rows.png")
    cv2.imwrite(str(tmp_path / "16 bits.png"), np.full((4, 4, 3), 1000, np.uint16))
    for cause in ("colour", "transparent", "2 rows", "16 bits"):
        with pytest.raises(TorchrayError, match=f"{cause}.png: .*{cause}"):
            load(tmp_path / f"{cause}.png", cell_size=1)


def test_a_grey_whose_channels_were_rounded_apart_is_a_height(tmp_path):
    Image.new("RGB", (4, 4), (100, 101, 100)).save(tmp_path / "h.png")
    close(load(tmp_path / "h.png", cell_size=1).scene.surface[0].heights, 100)


@pytest.mark.parametrize(("dtype", "missing"), [(np.float32, "-9999"), (np.float32, "-3.40282e+38"), (np.uint8, "255")])
def test_a_tiffs_missing_heights_are_named(tmp_path, dtype, missing):
    heights = HEIGHTS.astype(dtype)
    Image.fromarray(heights).save(tmp_path / "h.tif", tiffinfo={42113: missing})
    close(load(tmp_path / "h.tif", cell_size=1).scene.surface[0].heights, HEIGHTS[::-1])
    heights[1, 1] = float(missing)
    Image.fromarray(heights).save(tmp_path / "h.tif", tiffinfo={42113: missing})
    with pytest.raises(TorchrayError, match=re.escape(f"GDAL_NODATA={missing}")):
        load(tmp_path / "h.tif", cell_size=1)


def test_without_trimesh_the_error_gives_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trimesh", None)
    with pytest.raises(UnsupportedError, match="pip install trimesh"):
        load(saved(tmp_path / "map.stl", ascii_stl()))


def test_nothing_is_unpickled(tmp_path):
    class Telltale:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.save(tmp_path / "objects.npy", np.full((2, 2), Telltale()))
    for file in (tmp_path / "objects.npy", saved(tmp_path / "pickle.npy", pickle.dumps(Telltale()))):
        with pytest.raises(TorchrayError, match=f"cannot read .*{file.name}"):
            load(file, cell_size=1)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(("name", "cell_size"), [("big.obj", None), ("big.npy", 1)])
def test_a_file_past_the_limit_is_refused(tmp_path, name, cell_size):
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(limits.LIMITS["bytes of a file"] + 1)
    with pytest.raises(TorchrayError, match=f"{name}: it has 536,870,913 bytes, and the limit is"):
        load(tmp_path / name, cell_size=cell_size)


def test_small_files_that_stand_for_too_much_are_refused_from_their_headers(tmp_path, trimesh):
    repeated = gltf(tmp_path, [{"mesh": 0}])
    repeated["accessors"][1]["count"] = 63_000_000
    saved(tmp_path / "repeated.gltf", json.dumps(repeated))
    saved(tmp_path / "scan.ply", ply(ELL_FACES).replace(b"vertex 12", b"vertex 60000001"))
    Image.new("1", (5000, 8001)).save(tmp_path / "flat.png")
    np.lib.format.open_memmap(tmp_path / "flat.npy", "w+", np.uint8, (5000, 8001))
    for name, count in {
        "repeated.gltf": "21,000,000 triangles",
        "scan.ply": "60,000,001 vertices",
        "flat.png": "40,005,000 heights",
        "flat.npy": "40,005,000 heights",
    }.items():
        with pytest.raises(TorchrayError, match=f"{name}: it has {count}, and the limit is"):
            load(tmp_path / name, cell_size=1 if "flat" in name else None)


@pytest.mark.parametrize("name", ["a.obj", *MESHES])
def test_every_mesh_format_keeps_to_the_limit_on_triangles(tmp_path, trimesh, name, monkeypatch):
    file = saved(tmp_path / name, sample(tmp_path, name, trimesh))
    monkeypatch.setitem(limits.LIMITS, "triangles", 20)
    load(file)
    monkeypatch.setitem(limits.LIMITS, "triangles", 19)
    with pytest.raises(TorchrayError, match="20 triangles, and the limit is 19"):
        load(file)
