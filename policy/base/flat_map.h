#pragma once

#include <tsl/robin_map.h>

#include <bit>
#include <cstdint>

namespace gpuguard {

// Addresses differ only in their middle bits, and the map indexes by the low ones.
struct AddressHash {
  template <class Key>
  std::size_t operator()(Key key) const {
    const auto product =
        static_cast<unsigned __int128>(std::bit_cast<std::uint64_t>(key)) * 0x9e3779b97f4a7c15;
    return static_cast<std::size_t>(product ^ (product >> 64));
  }
};

template <class Key, class Value>
using FlatMap = tsl::robin_map<Key, Value, AddressHash>;

}  // namespace gpuguard
