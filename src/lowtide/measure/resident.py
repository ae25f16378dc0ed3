"""The CPU's meter alone. For any device: `require_device(name).peak_meter()`."""

from lowtide.device.resident import PeakMeter, is_supported, resident_bytes

__all__ = ["PeakMeter", "is_supported", "resident_bytes"]
