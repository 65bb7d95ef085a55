from torchray.errors import TorchrayError, UnsupportedError
from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.raycast import RayCast
