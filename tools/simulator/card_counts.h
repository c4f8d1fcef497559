// The bytes on each card, across processes. Tests compare this count with the cap.
#pragma once

#include <vector>

#include "tools/simulator/machine.h"

namespace gpusim {

// NVML's figure for a process leaves out pinned memory, and managed memory whether it is paged or not.
enum class Use { listed, unlisted, paged };

[[nodiscard]] bool take_from_card(int card, Size size, Use use = Use::listed);
void return_to_card(int card, Size size, Use use = Use::listed);

// What CUDA and NVML show as used. Pages are taken in batches, and the rest of a batch looks used until
// someone needs it.
Size shown_as_used(int card);

struct Holder {
  int pid;
  Size listed;
  unsigned busy;  // the percentage of the time that its kernels are said to run
};

std::vector<Holder> holders_of(int card);

}  // namespace gpusim

extern "C" {
gpusim::Size gpusim_used(int card);
gpusim::Size gpusim_peak(int card);
// The peak since this was last called.
gpusim::Size gpusim_restart_peak(int card);
gpusim::Size gpusim_listed_for(int card, int pid);
}
