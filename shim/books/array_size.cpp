#include "shim/books/array_size.h"

#include "shim/books/streams.h"

namespace gpuguard {
namespace {

// From CUDA 11.6, a twin with deferred mapping takes no memory and tells what it would need.
std::optional<Bytes> ask_driver(const Card& card, CUDA_ARRAY3D_DESCRIPTOR shape,
                                std::optional<unsigned> levels) {
  int is_supported = 0;
  driver().cuDeviceGetAttribute(&is_supported, CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED,
                                card.ordinal());
  if (is_supported == 0) return std::nullopt;
  const RelaxedCapture relaxed;
  shape.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
  CUDA_ARRAY_MEMORY_REQUIREMENTS needs{};
  if (CUmipmappedArray twin = nullptr;
      levels && driver().cuMipmappedArrayCreate(&twin, &shape, *levels) == CUDA_SUCCESS) {
    driver().cuMipmappedArrayGetMemoryRequirements(&needs, twin, card.ordinal());
    driver().cuMipmappedArrayDestroy(twin);
  }
  if (CUarray twin = nullptr; !levels && driver().cuArray3DCreate_v2(&twin, &shape) == CUDA_SUCCESS) {
    driver().cuArrayGetMemoryRequirements(&needs, twin, card.ordinal());
    driver().cuArrayDestroy(twin);
  }
  return needs.size != 0 ? std::optional<Bytes>(needs.size) : std::nullopt;
}

Bytes channel_size(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_NV12:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
    case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
      return 1;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return 4;
    default:
      return 2;
  }
}

// Rows and columns are padded to tiles of 64 bytes by 8 rows.
Bytes estimate(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  const Bytes element = channel_size(shape.Format) * shape.NumChannels;
  Bytes size = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    const auto halved = [level](Bytes extent) { return std::max<Bytes>(extent >> level, 1); };
    const Bytes rows = shape.Height == 0 ? 1 : round_up(halved(shape.Height), 8);
    const Bytes planes = has_layers ? std::max<Bytes>(shape.Depth, 1) : halved(shape.Depth);
    size = plus(size, times(times(round_up(times(halved(shape.Width), element), 64), rows), planes));
    if (halved(shape.Width) == 1 && halved(shape.Height) == 1 && (has_layers || planes == 1)) break;
  }
  return size;
}

}  // namespace

Bytes array_size(const Card& card, const CUDA_ARRAY3D_DESCRIPTOR& shape, std::optional<unsigned> levels) {
  // These are backed by cuMemCreate memory, which is charged there.
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const auto exact = card.is_measured ? ask_driver(card, shape, levels) : std::nullopt;
  return exact ? *exact : estimate(shape, levels.value_or(1));
}

}  // namespace gpuguard
