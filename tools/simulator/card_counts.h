// The bytes on each card, across processes. Tests compare this count with the cap.
#pragma once

#include <vector>

#include "tools/simulator/machine.h"

namespace gpusim {

// NVML's figure for a process leaves out managed and pinned memory.
enum class Use { listed, unlisted };

[[nodiscard]] bool take_from_card(int card, Size size, Use use = Use::listed);
void return_to_card(int card, Size size, Use use = Use::listed);

struct Holder {
  int pid;
  Size listed;
};

std::vector<Holder> holders_of(int card);

}  // namespace gpusim

extern "C" {
gpusim::Size gpusim_used(int card);
gpusim::Size gpusim_peak(int card);
}
