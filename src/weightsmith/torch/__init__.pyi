from .calibration.entry import calibrate as calibrate
from .export import custom_operator as custom_operator
from .export import export_onnx as export_onnx
from .frozen import freeze as freeze
from .narrowing.entry import narrow as narrow
from .pretrained import from_pretrained as from_pretrained
from .profiler.forward import profile as profile
