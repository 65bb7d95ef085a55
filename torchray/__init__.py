from torchray.scene import HeightField, Mesh, Scene
from torchray.sensors.raycast import RayCast
