// GPUGUARD_GROWTH=paged: an arena becomes managed memory, which the card commits at first touch.
#pragma once

#include "shim/books/card.h"

namespace gpuguard {

// Whether a cuMemAlloc of this size on the current context's card should become managed memory.
bool should_page(Card& card, Bytes size);

void report_paged(const Card& card, Bytes size);

// After cuIpcGetMemHandle has failed.
void explain_if_paged(CUdeviceptr address);

}  // namespace gpuguard
