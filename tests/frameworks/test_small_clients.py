from real import framework


def test_numba_meets_the_cap(machine):
    code = """
        from numba import cuda as numba_cuda
        print(numba_cuda.current_context().get_memory_info().total // MIB)
        held = []
        try:
            while True:
                held.append(numba_cuda.device_array(64 * MIB, 'uint8'))
        except numba_cuda.cudadrv.driver.CudaAPIError as error:
            print(int(error.code), 64 * len(held), card_count('peak'))
    """
    result = framework(machine, code, limit="2G", log_format="json")
    assert result.words == ["2048", "2", "1728", "2028"]
    assert not result.events("failed")


def test_pynvml_sees_the_smaller_card_without_starting_cuda(machine):
    code = """
        import pynvml
        pynvml.nvmlInit()
        for version in None, pynvml.nvmlMemory_v2:
            memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), version)
            print(memory.total // MIB, memory.free // MIB, memory.used)
        print('libcuda.so' in open('/proc/self/maps').read())
    """
    assert framework(machine, code, limit="25%").words == ["4096", "4096", "0"] * 2 + ["False"]
