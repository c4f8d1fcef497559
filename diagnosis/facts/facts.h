// What is known of a failed start. An empty optional always means unknown, never absent or off.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "diagnosis/facts/version.h"
#include "policy/memory/implicit_memory.h"
#include "policy/settings/view.h"

namespace gpuguard::diagnosis {

enum class Stage {
  none,     // No call failed.
  loading,  // libcuda did not load.
  init,     // cuInit or nvmlInit
  device,   // cuDeviceGet
  context,
  memory,
  code,    // a module or library load
  handle,  // cudnnCreate and its like
};

// The account that gpuguard refused memory for.
struct Refusal {
  Bytes limit;
  Bytes used;
  bool is_sites;  // the user's ceiling, and not a job's limit
};

// What only the failing process itself can know.
struct Incident {
  Stage stage = Stage::none;
  std::string call;
  int code = 0;
  int driver_code = 0;  // CUDA's code for the call, or for a driver call that failed inside it
  std::vector<std::string> recent_calls;
  std::string setting_error;
  bool is_site_file_bad = false;

  std::optional<int> started_by_pid;  // if another process called cuInit, and this one was forked from it
  bool has_cuda_started = false;
  std::optional<int> ordinal;
  std::optional<int> device_count;
  std::string card_uuid;
  std::optional<Version> compute_capability;
  bool is_integrated = false;
  std::optional<MemoryFigures> memory;
  Bytes largest_allocation = 0;
  std::string wait_ending;         // how a wait in the queue failed, and who held the card then
  std::optional<Refusal> refusal;  // if gpuguard refused memory inside the call

  std::optional<Version> driver_cuda;
  std::optional<Version> needed_cuda;
  std::string needed_by;

  std::optional<Version> cudnn;
  std::string cudnn_path;
  bool was_cudnn_dropped = false;  // created, asked for its version and destroyed at once

  std::string missing_library;  // as given to dlopen
  std::string loader_error;
  bool loads_libcuda = false;  // for a process that has not, to see which file a program would get
};

struct LibraryFile {
  std::string path;  // with links resolved
  std::optional<Version> version;
  Bytes size = 0;
};

struct Libraries {
  std::vector<std::string> mapped;
  std::optional<LibraryFile> libcuda;
  std::vector<LibraryFile> libcuda_copies;  // on the search path, whether loaded or not
  std::optional<LibraryFile> nvml;
  std::vector<std::string> cudnn_copies;
  std::string loader_error;
};

struct PciGpu {
  std::string address;
  unsigned device_id = 0;
  std::string driver;
  bool is_off_bus = false;
};

struct DeviceNode {
  std::string path;
  int open_error = 0;
  unsigned mode = 0;
  unsigned group = 0;
  std::optional<unsigned> major;
};

struct Kernel {
  std::string release;
  bool is_wsl = false;
  bool is_tegra = false;
  std::optional<Version> driver;
  std::optional<bool> is_open_module;
  std::optional<bool> is_nvidia_loaded;
  std::optional<bool> is_uvm_loaded;
  std::optional<std::string> module_on_disk;  // "" if this kernel has none
  std::optional<Version> module_on_disk_version;
  std::vector<std::string> kernels_with_module;
  bool enforces_signatures = false;
  std::optional<std::vector<PciGpu>> gpus;
  std::vector<DeviceNode> nodes;
  std::optional<unsigned> uvm_major;
  bool has_suspended = false;
  std::optional<bool> preserves_video_memory;
  bool has_uvm_hmm_with_kaslr = false;
  bool has_nvswitch = false;
  bool has_fabric_manager = false;
  std::optional<Bytes> memory_free;
  std::optional<Bytes> memory_available;
};

struct Process {
  unsigned pid = 0;
  std::map<std::string, std::string, std::less<>> environment;  // the few variables that matter
  std::string container;                                        // what shows that this is one
  std::optional<Bytes> address_space_limit;
  bool has_asan = false;
  bool has_seccomp = false;
  std::string blocked_operation;
  bool has_mps_socket = false;
};

struct NvmlCard {
  std::string name;
  std::string uuid;
  bool is_lost = false;
  std::optional<MemoryFigures> memory;
  Bytes reserved = 0;  // the part of the total that the driver keeps
  std::vector<ProcessUse> processes;
  bool is_exclusive = false;
  bool is_prohibited = false;
  bool has_mig_without_instance = false;
  bool is_unlicensed_vgpu = false;
  bool has_uncorrected_errors = false;
  bool is_fabric_pending = false;
};

struct Nvml {
  std::optional<int> init_code;
  std::vector<NvmlCard> cards;
};

struct Framework {
  std::string name;
  Version cudnn;  // the version that it was built for
  std::string source;
};

struct Facts {
  Incident incident;
  Libraries libraries;
  Kernel kernel;
  Process process;
  Nvml nvml;
  std::vector<Framework> frameworks;
};

using Labelled = std::vector<std::pair<std::string, std::string>>;

// A line for each main fact, fit for a bug report.
Labelled describe(const Facts& facts);

}  // namespace gpuguard::diagnosis
