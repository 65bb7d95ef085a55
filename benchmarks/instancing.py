"""Time and memory from a file of instances to the first hit.

Each case runs in a process of its own, on one thread.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from pxr import Gf, Usd, UsdGeom, Vt
from tensordict import TensorDict

import torchray
from benchmarks import options

FORMS = ("points.usdc", "references.usdc", "nodes.gltf")


def hill(triangles: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    side = round((triangles / 2) ** 0.5) + 1
    x, y = np.meshgrid(*[np.linspace(-1, 1, side)] * 2)
    a = (np.arange(side - 1)[:, None] * side + np.arange(side - 1)).ravel()
    faces = np.stack([a, a + 1, a + side + 1, a, a + side + 1, a + side], 1)
    vertices = np.stack([x, y, 1 - x * x - y * y + rng.uniform(0, 0.02, x.shape)], -1)
    return vertices.reshape(-1, 3).astype("<f4"), faces.ravel().astype("<i4")


def write_usd(file: Path, meshes: list, places: np.ndarray, quats: np.ndarray) -> None:
    stage = Usd.Stage.CreateNew(str(file))
    UsdGeom.SetStageMetersPerUnit(stage, 1)
    UsdGeom.SetStageUpAxis(stage, "Z")
    stage.CreateClassPrim("/Kit")
    kit, chosen = [f"/Kit/part_{i}" for i in range(len(meshes))], np.arange(len(places)) % len(meshes)
    for path, (vertices, corners) in zip(kit, meshes, strict=True):
        mesh = UsdGeom.Mesh.Define(stage, f"{path}/mesh")
        mesh.CreatePointsAttr(vertices)
        mesh.CreateFaceVertexCountsAttr(np.full(len(corners) // 3, 3, np.int32))
        mesh.CreateFaceVertexIndicesAttr(corners)
    if "points" in file.name:
        instancer = UsdGeom.PointInstancer.Define(stage, "/All")
        instancer.CreatePrototypesRel().SetTargets(kit)
        instancer.CreateProtoIndicesAttr(chosen.tolist())
        instancer.CreatePositionsAttr(places)
        instancer.CreateOrientationsAttr(Vt.QuathArray([Gf.Quath(w, x, y, z) for x, y, z, w in quats.tolist()]))
    else:
        for i, (place, (x, y, z, w)) in enumerate(zip(places.tolist(), quats.tolist(), strict=True)):
            copy = UsdGeom.Xform.Define(stage, f"/Row_{i // 100}/copy_{i}")
            copy.AddTranslateOp().Set(tuple(place))
            copy.AddOrientOp().Set(Gf.Quatf(w, x, y, z))
            copy.GetPrim().GetReferences().AddInternalReference(kit[chosen[i]])
            copy.GetPrim().SetInstanceable(True)
    stage.Save()


def write_gltf(file: Path, meshes: list, places: np.ndarray, quats: np.ndarray) -> None:
    arrays = [array for mesh in meshes for array in mesh]
    starts = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    file.with_suffix(".bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    types = {"componentType": 5126, "type": "VEC3"}, {"componentType": 5125, "type": "SCALAR"}
    poses = enumerate(zip(places.tolist(), quats.tolist(), strict=True))
    tree = {
        "asset": {"version": "2.0"},
        "buffers": [{"uri": file.with_suffix(".bin").name, "byteLength": starts[-1]}],
        "bufferViews": [{"buffer": 0, "byteOffset": starts[i], "byteLength": x.nbytes} for i, x in enumerate(arrays)],
        "accessors": [{"bufferView": i, "count": len(x), **types[i % 2]} for i, x in enumerate(arrays)],
        "meshes": [
            {"primitives": [{"attributes": {"POSITION": i}, "indices": i + 1}]} for i in range(0, len(arrays), 2)
        ],
        "nodes": [{"mesh": i % len(meshes), "translation": place, "rotation": quat} for i, (place, quat) in poses],
        "scenes": [{"nodes": list(range(len(places)))}],
    }
    file.write_text(json.dumps(tree))


def write(file: Path, meshes: int, triangles: int, instances: int) -> None:
    rng = np.random.default_rng(0)
    quats = rng.normal(size=(instances, 4))
    poses = rng.uniform(-100, 100, (instances, 3)), quats / np.linalg.norm(quats, axis=1, keepdims=True)
    (write_gltf if file.suffix == ".gltf" else write_usd)(file, [hill(triangles, rng) for _ in range(meshes)], *poses)


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(file: Path, small: Path) -> str:
    def first_hit(scene: torchray.Scene) -> None:
        ray = TensorDict(origins=torch.zeros(1, 1, 3), directions=torch.ones(1, 1, 3), batch_size=[1])
        torchray.RayCast(scene, max_distance=1)(ray)

    torch.set_num_threads(1)
    first_hit(torchray.Scene.from_file(small))  # loads the libraries and the kernels
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = peak_bytes(), time.process_time()
    scene, loaded = torchray.Scene.from_file(file), time.process_time()
    first_hit(scene)
    built, peak = time.process_time() - loaded, peak_bytes() - before
    return f"{len(scene.meshes):6} {loaded - start:7.2f} {built:8.2f} {peak / 2**20:9.0f}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--meshes", type=options.count, default=100)
    parser.add_argument("--triangles", type=options.count, nargs="+", default=(1000, 10_000), help="of each mesh")
    parser.add_argument("--instances", type=options.count, nargs="+", default=(100, 10_000))
    args = parser.parse_args(argv)
    print("file            triangles instances meshes  load s  trees s  peak MiB")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        for form in args.forms:
            write(small := Path(folder, f"small_{form}"), 1, 8, 1)
            for triangles in args.triangles:
                for instances in args.instances:
                    write(file := Path(folder, f"{triangles}_{instances}_{form}"), args.meshes, triangles, instances)
                    print(f"{form:15} {triangles:9,} {instances:9,}", pool.apply(measure, (file, small)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
