"""Stages that make one reading of several sensors'."""

from collections.abc import Sequence

from torch import Tensor

from torchray.clock import Tick
from torchray.errors import TorchrayError
from torchray.nn.stage import Stage
from torchray.reading import POSE, Description, Reading

# In the `frame` of a reading that will be joined: the number of the sensor's frame; the pose of the join's `body` when
# that was taken; and, unless they are in the sensor's frame, the rotation that takes its normals there.
NUMBER, BODY, NORMAL_TURN = "number", "body", "normal_turn"
# In its `pixels`: an element's point in the sensor's frame, as the robot believes it, is START + measurement * STRIDE.
# Their first axis is 1 where all environments have the same, and START is left out where it is zero.
START, STRIDE = "start", "stride"


class Join(Stage):
    """Makes one reading of all the sensors'. The stages before it run for each sensor, and those after it once.

    Write `bind_all` and `join`. A row takes a joint frame when any sensor has a new one; or, if the join `follows` a
    body, at every control step.
    """

    needs = (POSE, NORMAL_TURN)
    # The body whose pose at capture each reading brings along, as `reading.frame["body"]`.
    body: str | int | None = None

    def bind_all(self, descriptions: Sequence[Description]) -> Description:
        """In place of `bind`. By default the result is like the first sensor's value, with no other outputs."""
        return descriptions[0].replace(outputs=(descriptions[0].quantity,), settled=True, images=(), optics=None)

    def join(self, readings: Sequence[Reading], tick: Tick) -> Reading:
        """In place of `step`."""
        raise TorchrayError(f"{type(self).__name__} is an nn.Join, so it needs a method join(self, readings, tick)")

    def forward(self, x: Tensor, reset: Tensor | None = None) -> Tensor:
        raise TorchrayError(f"{type(self).__name__} needs to know its sensors, so it works only in a Pipeline")
