#include "shim/cuda/array_size.h"

#include <algorithm>
#include <bit>

namespace gpuguard {
namespace {

// The card stores tiles of 64 bytes by 8 rows, stacked up to 16 high, or 16 deep in a volume.
constexpr Bytes kTileWidth = 64;
constexpr Bytes kTileRows = 8;
constexpr Bytes kMostStacked = 16;

// What is stored as one: a pixel, or a compressed square of them.
struct Element {
  Bytes size;
  Bytes pixels_across = 1;
};

Element element_of(CUarray_format format, Bytes channels) {
  switch (format) {
    case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC1_UNORM_SRGB:
    case CU_AD_FORMAT_BC4_UNORM ... CU_AD_FORMAT_BC4_SNORM:
      return {8, 4};
    case CU_AD_FORMAT_BC2_UNORM ... CU_AD_FORMAT_BC3_UNORM_SRGB:
    case CU_AD_FORMAT_BC5_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
      return {16, 4};
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
    case CU_AD_FORMAT_NV12:
    case CU_AD_FORMAT_UNORM_INT_101010_2:
    case CU_AD_FORMAT_UNORM_INT8X1 ... CU_AD_FORMAT_UNORM_INT8X4:
    case CU_AD_FORMAT_SNORM_INT8X1 ... CU_AD_FORMAT_SNORM_INT8X4:
      return {channels};
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
      return {4 * channels};
    default:  // For video formats, this is an upper bound.
      return {2 * channels};
  }
}

// The extent of one stack of tiles: a power of two that covers `extent`, within the bounds of a stack.
Bytes stacked(Bytes extent, Bytes step) {
  return std::bit_ceil(std::clamp(extent, step, kMostStacked * step));
}

}  // namespace

Bytes array_size(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  // These are backed by cuMemCreate memory, which is charged there.
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  const bool is_volume = shape.Depth != 0 && !has_layers;
  const Element element = element_of(shape.Format, shape.NumChannels);
  const auto in_elements = [&](Bytes pixels) { return minus(pixels, 1) / element.pixels_across + 1; };

  Bytes size = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 64U); ++level) {
    const Bytes row_size = round_up(times(in_elements(shape.Width >> level), element.size), kTileWidth);
    const Bytes rows = in_elements(shape.Height >> level);
    const Bytes planes = is_volume ? std::max<Bytes>(shape.Depth >> level, 1) : 1;
    const Bytes plane_size =
        times(row_size, round_up(rows, is_volume ? kTileRows : stacked(rows, kTileRows)));
    size = plus(size, times(plane_size, round_up(planes, stacked(planes, 1))));
    if (std::max<Bytes>({shape.Width >> level, shape.Height >> level, planes}) <= 1) break;
  }
  // Each layer starts on a whole stack, here of the height that is nearest to its own.
  const Bytes height = in_elements(shape.Height);
  const Bytes stack_size = kTileWidth * stacked(std::bit_floor(plus(height, height / 2)), kTileRows);
  return has_layers ? times(round_up(size, stack_size), std::max<Bytes>(shape.Depth, 1)) : size;
}

}  // namespace gpuguard
