"""Write a detector as one ONNX file, which runs without torch or pnps."""

from pnps.export.writing import export

__all__ = ["export"]
