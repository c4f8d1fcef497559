// The card hands out memory in 2 MiB blocks, and small allocations share one.
// So a set of allocations costs the distinct blocks that their addresses touch.
#pragma once

#include <algorithm>
#include <utility>

#include "policy/base/bytes.h"
#include "policy/base/flat_map.h"

namespace gpuguard {

inline constexpr Bytes kBlock = 2 * kMiB;
inline constexpr Bytes kAlignment = 512;
inline constexpr Bytes kLargestPacked = kMiB;

class Blocks {
 public:
  // Returns the size of the blocks that only this allocation touches. `size` is above 0.
  Bytes add(std::uint64_t address, Bytes size) {
    return count(address, size,
                 [&](std::uint64_t block, std::uint32_t part) { return (filled_[block] += part) == part; });
  }

  // Returns the size of the blocks that fall empty.
  Bytes remove(std::uint64_t address, Bytes size) {
    return count(address, size, [&](std::uint64_t block, std::uint32_t part) {
      const auto found = filled_.find(block);
      if ((found.value() -= part) > 0) return false;
      filled_.erase(found);
      return true;
    });
  }

  // Whether the driver might place this allocation in a block that is already paid for. It looks at each.
  [[nodiscard]] bool may_absorb(Bytes size) const {
    return size <= kLargestPacked && std::any_of(filled_.begin(), filled_.end(), [&](const auto& block) {
             return block.second + size <= kBlock;
           });
  }

  [[nodiscard]] std::size_t partly_filled() const { return filled_.size(); }

 private:
  // Only the first and the last block can be shared, and only if the allocation does not fill them.
  static Bytes count(std::uint64_t address, Bytes size, auto is_sole_user) {
    const std::uint64_t end = address + size;
    const std::uint64_t first = address / kBlock;
    const std::uint64_t last = (end - 1) / kBlock;
    // Allocations are aligned, so the bytes up to the next one are spoken for too. Nothing is packed behind a
    // large one.
    const auto part = [size](Bytes bytes) {
      return static_cast<std::uint32_t>(size > kLargestPacked ? kBlock : round_up(bytes, kAlignment));
    };
    if (first == last) return size == kBlock || is_sole_user(first, part(size)) ? kBlock : 0;
    std::uint64_t blocks = last - first + 1;
    if (address % kBlock != 0 && !is_sole_user(first, part(kBlock - address % kBlock))) --blocks;
    if (end % kBlock != 0 && !is_sole_user(last, part(end % kBlock))) --blocks;
    return blocks * kBlock;
  }

  FlatMap<std::uint64_t, std::uint32_t> filled_;
};

struct Extent {
  std::uint64_t address;
  Bytes size;
};

// Invents places for allocations that have no address (arrays). Which blocks the card leaves partly filled is
// unknown, so the first few small ones get a block each. That is an upper bound while they are few, and a
// margin once they are many.
class ArrayPlacement {
 public:
  Extent next(Bytes size, const Blocks& among) {
    constexpr std::size_t kUnpackedBlocks = 16;
    if (size > kLargestPacked) return {take_blocks(size), round_up(size, kBlock)};
    size = round_up(size, kAlignment);
    if (size > open_end_ - open_ || among.partly_filled() < kUnpackedBlocks) {
      open_ = take_blocks(size);
      open_end_ = open_ + kBlock;
    }
    return {std::exchange(open_, open_ + size), size};
  }

 private:
  std::uint64_t take_blocks(Bytes size) { return std::exchange(end_, end_ + round_up(size, kBlock)); }

  std::uint64_t end_ = std::uint64_t{1} << 63;  // above every real address
  std::uint64_t open_ = 0;
  std::uint64_t open_end_ = 0;
};

}  // namespace gpuguard
