"""What a test's program can call. It reaches the driver by dlsym, as ctypes does."""

import ctypes
import os
from ctypes import CDLL, CFUNCTYPE, byref, c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache

MIB = 1 << 20
GIB = 1 << 30


@cache
def cuda():
    return CDLL("libcuda.so.1")


def start(device=0):
    context = c_void_p()
    return (
        cuda().cuInit(0)
        or cuda().cuDevicePrimaryCtxRetain(byref(context), device)
        or cuda().cuCtxSetCurrent(context)
    )


blocks = []


def allocate(size, function=None):
    block = c_uint64()
    result = (function or cuda().cuMemAlloc_v2)(byref(block), c_size_t(size))
    if result == 0:
        blocks.append(block)
    return result


def free():
    return cuda().cuMemFree_v2(blocks.pop())


def figures():
    """Free and total, in MiB."""
    available, total = c_size_t(), c_size_t()
    assert cuda().cuMemGetInfo_v2(byref(available), byref(total)) == 0
    return available.value // MIB, total.value // MIB


def create_handle(library, name="cudnnCreate"):
    return getattr(CDLL(library), name)(byref(c_void_p()))


def card_count(name, card=0, *pid):
    """The simulator's own "used", "peak", "restart_peak" or "listed_for", in MiB."""
    read = getattr(CDLL("libgpusim.so"), f"gpusim_{name}")
    read.restype = c_uint64
    return read(card, *pid) // MIB


def address(function):
    return ctypes.cast(function, c_void_p).value


def resolve(base, version, flags=0, resolver=None):
    """The address that cuGetProcAddress gives."""
    found = c_void_p()
    (resolver or cuda().cuGetProcAddress_v2)(base.encode(), byref(found), version, c_uint64(flags), None)
    return found.value


def function_at(location):
    return cuda()._FuncPtr(location)


def unguarded(name):
    """A driver function itself, in a program that has gpuguard preloaded."""
    dlvsym = CDLL(None).dlvsym
    dlvsym.restype = c_void_p
    dlsym = CFUNCTYPE(c_void_p, c_void_p, c_char_p)(dlvsym(None, b"dlsym", b"GPUGUARD_UNGUARDED"))
    return function_at(dlsym(cuda()._handle, name.encode()))


def place_of(location):
    """The file and the symbol at an address."""
    info = (c_char_p * 4)()
    CDLL(None).dladdr(c_void_p(location), info)
    return os.path.basename(info[0].decode()), info[2] and info[2].decode()
