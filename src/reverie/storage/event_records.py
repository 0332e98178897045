"""Frames an event as TensorBoard's files hold it. TensorBoard's own writer takes a tenth of a second to import."""

import struct

_CASTAGNOLI = 0x82F63B78
_MASK = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF


def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = (byte >> 1) ^ (_CASTAGNOLI * (byte & 1))
    return byte


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _with_checksum(data: bytes) -> bytes:
    crc = _ALL_BITS
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= _ALL_BITS
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + _MASK) & _ALL_BITS)


def as_record(data: bytes) -> bytes:
    """The TFRecord format: the length and then the data, each with its masked CRC-32C."""
    return _with_checksum(struct.pack("<Q", len(data))) + _with_checksum(data)
