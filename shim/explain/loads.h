// Notices failed loads without ever calling dlopen on a caller's behalf: it notes the name, and judges later.
#pragma once

#include <optional>

#include "shim/explain/history.h"

namespace gpuguard {

void note_load_request(const char* name, const void* caller);
// Returns the text to give the caller: the loader frees `error` at its next call, which may be one of ours.
char* note_loader_error(char* error, const void* caller);

// Marks the requests that did load. It must run before a dlclose hides that.
void judge_load_requests();

// The last request in a family ("libcuda.so", "libcudnn") that did not load. Loaders try several names,
// so only the last one for each library counts.
std::optional<LoadRequest> failed_load(std::string_view family);

}  // namespace gpuguard
