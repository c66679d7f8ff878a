"""What a finished run shows and ships: the report and the ONNX export."""
