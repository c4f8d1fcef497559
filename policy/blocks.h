// The card hands out memory in 2 MiB blocks, and small allocations share one.
// So a set of allocations costs the distinct blocks that their addresses touch.
#pragma once

#include "policy/bytes.h"
#include "policy/flat_map.h"

namespace gpuguard {

inline constexpr Bytes kBlock = 2 * kMiB;
inline constexpr Bytes kLargestPacked = kMiB;

class Blocks {
 public:
  // Returns the size of the blocks that only this allocation touches. `size` is above 0.
  Bytes add(std::uint64_t address, Bytes size) {
    const Bytes cost = count(address, size, [&](std::uint64_t block) { return ++sharers_[block] == 1; });
    slack_ += cost - size;
    return cost;
  }

  // Returns the size of the blocks that fall empty.
  Bytes remove(std::uint64_t address, Bytes size) {
    const Bytes freed = count(address, size, [&](std::uint64_t block) {
      const auto found = sharers_.find(block);
      if (--found.value() > 0) return false;
      sharers_.erase(found);
      return true;
    });
    slack_ -= freed - size;
    return freed;
  }

  // Whether the driver might place this allocation in blocks that are already paid for.
  [[nodiscard]] bool may_absorb(Bytes size) const { return size <= kLargestPacked && size <= slack_; }

  [[nodiscard]] std::size_t partly_filled() const { return sharers_.size(); }

 private:
  // Only the first and the last block can be shared, and only if the allocation does not fill them.
  static Bytes count(std::uint64_t address, Bytes size, auto is_sole_user) {
    const std::uint64_t first = address / kBlock;
    const std::uint64_t last = (address + size - 1) / kBlock;
    const bool shares_head = address % kBlock != 0;
    const bool shares_tail = (address + size) % kBlock != 0;
    std::uint64_t blocks = last - first + 1;
    if (shares_head && !is_sole_user(first)) --blocks;
    if (shares_tail && !(shares_head && first == last) && !is_sole_user(last)) --blocks;
    return blocks * kBlock;
  }

  FlatMap<std::uint64_t, std::uint32_t> sharers_;
  Bytes slack_ = 0;
};

struct Extent {
  std::uint64_t address;
  Bytes size;
};

// Invents places for allocations that have no address (arrays). How the card packs small ones is unknown, so
// the first few get a block each. That is an upper bound while they are few, and a margin once they are many.
class ImaginedAddresses {
 public:
  Extent next(Bytes size, const Blocks& among) {
    constexpr std::size_t kUnpackedBlocks = 16;
    if (size > kLargestPacked) return {take_blocks(size), round_up(size, kBlock)};
    size = round_up(size, 512);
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
