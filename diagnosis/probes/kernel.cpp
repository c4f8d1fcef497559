#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "diagnosis/probes/probes.h"
#include "policy/base/files.h"
#include "policy/base/text.h"

namespace gpuguard::diagnosis {
namespace {

std::optional<bool> is_loaded(const std::string& module) {
  if (first_line("/sys/module/" + module + "/initstate") == "live") return true;
  // A kernel built without modules has no such file.
  const auto modules = read_file("/proc/modules");
  return modules ? std::optional(value_after(*modules, module + ' ').has_value()) : std::nullopt;
}

// Debian calls it nvidia-current.ko, nvidia-tesla-470.ko and so on. nvidiafb and its like are not the driver.
bool is_driver_module(std::string_view path) {
  const auto name = file_name(path);
  return name.starts_with("nvidia.ko") || name.starts_with("nvidia-current") ||
         name.starts_with("nvidia-open") || name.starts_with("nvidia-tesla") ||
         name.starts_with("nvidia-legacy");
}

std::optional<std::string> module_listed_in(const std::string& folder) {
  const auto dependencies = read_file(folder + "/modules.dep");
  if (!dependencies) return std::nullopt;
  // Its companions (nvidia-current-uvm) have longer names.
  std::string_view shortest;
  for (const auto line : split(*dependencies, '\n')) {
    const auto path = line.substr(0, line.find(':'));
    if (is_driver_module(path) && (shortest.empty() || path.size() < shortest.size())) shortest = path;
  }
  return shortest.empty() || shortest.starts_with('/') ? std::string(shortest)
                                                       : folder + '/' + std::string(shortest);
}

void probe_module_on_disk(Kernel& kernel) {
  const std::string folder = "/lib/modules/" + kernel.release;
  kernel.module_on_disk = module_listed_in(folder);
  if (kernel.module_on_disk == "") {
    for (const std::string& other : matching("/lib/modules", "*")) {
      if (!module_listed_in(other).value_or("").empty())
        kernel.kernels_with_module.emplace_back(file_name(other));
    }
  }
  const std::string path = kernel.module_on_disk.value_or("");
  const std::string contents = path.ends_with(".ko") ? read_file(path, 128 << 20).value_or("") : "";
  if (const auto at = contents.find(std::string_view("\0version=", 9)); at != std::string::npos) {
    kernel.module_on_disk_version = Version::find(contents.c_str() + at + 1);
  }
  if (!kernel.is_open_module && (contains(contents, "license=Dual MIT/GPL") || contains(path, "open"))) {
    kernel.is_open_module = true;
  }
}

bool enforces_signatures() {
  const auto variables = matching("/sys/firmware/efi/efivars", "SecureBoot-*");
  const std::string lockdown = first_line("/sys/kernel/security/lockdown");
  return (!variables.empty() && read_file(variables[0]).value_or("").ends_with('\1')) ||
         (!lockdown.empty() && !contains(lockdown, "[none]")) ||
         first_line("/sys/module/module/parameters/sig_enforce") == "Y";
}

std::optional<std::vector<PciGpu>> list_gpus() {
  if (access("/sys/bus/pci/devices", R_OK | X_OK) != 0) return std::nullopt;
  std::vector<PciGpu> gpus;
  for (const std::string& device : matching("/sys/bus/pci/devices", "*")) {
    const std::string vendor = first_line(device + "/vendor");
    const std::string kind = first_line(device + "/class");
    if (vendor.empty()) return std::nullopt;
    if (vendor != "0x10de" || !(kind.empty() || kind.starts_with("0x03"))) continue;
    std::array<char, 256> driver{};
    const bool is_bound = readlink((device + "/driver").c_str(), driver.data(), driver.size() - 1) > 0;
    gpus.push_back({std::string(file_name(device)),
                    static_cast<unsigned>(leading_number(first_line(device + "/device"), 16)),
                    std::string(is_bound ? file_name(driver.data()) : "")});
  }
  return gpus;
}

bool has_suspended() {
  timespec awake{};
  timespec since_boot{};
  clock_gettime(CLOCK_MONOTONIC, &awake);
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  return since_boot.tv_sec > awake.tv_sec + 1;
}

DeviceNode try_node(const std::string& path) {
  DeviceNode node;
  node.path = path;
  // Jetson's nvmap may be read-only for everyone.
  const int file = open(path.c_str(), (path == "/dev/nvmap" ? O_RDONLY : O_RDWR) | O_NONBLOCK | O_NOCTTY);
  node.open_error = file < 0 ? errno : close(file);
  if (struct stat status{}; stat(path.c_str(), &status) == 0) {
    node.mode = status.st_mode & 0777U;
    node.group = status.st_gid;
    if (S_ISCHR(status.st_mode)) node.major = major(status.st_rdev);
  }
  return node;
}

std::vector<std::string> node_paths(const Kernel& kernel) {
  if (kernel.is_wsl) return {"/dev/dxg"};
  std::vector<std::string> paths;
  if (!kernel.is_tegra) paths = {"/dev/nvidiactl", "/dev/nvidia-uvm"};
  // Jetson's debugger and profiler nodes are root's by design, so they are left out.
  const auto patterns = kernel.is_tegra
                            ? std::vector{"nvmap",         "nvhost-ctrl",  "nvhost-ctrl-gpu", "nvhost-gpu",
                                          "nvhost-as-gpu", "nvgpu/*/ctrl", "dri/renderD*"}
                            : std::vector{"nvidia[0-9]*"};
  for (const char* pattern : patterns)
    std::ranges::copy(matching("/dev", pattern), std::back_inserter(paths));
  return paths;
}

}  // namespace

Kernel probe_kernel() {
  Kernel kernel;
  utsname names{};
  uname(&names);
  kernel.release = names.release;
  kernel.is_wsl = exists("/dev/dxg");
  kernel.is_tegra = exists("/etc/nv_tegra_release") ||
                    contains(read_file("/proc/device-tree/compatible").value_or(""), "nvidia,tegra");

  const std::string banner = first_line("/proc/driver/nvidia/version");
  kernel.driver = Version::find(banner.empty() ? first_line("/sys/module/nvidia/version") : banner);
  if (!banner.empty()) kernel.is_open_module = contains(banner, "Open Kernel Module");
  kernel.is_nvidia_loaded = kernel.driver ? true : is_loaded("nvidia");
  kernel.is_uvm_loaded = is_loaded("nvidia_uvm");
  probe_module_on_disk(kernel);
  kernel.enforces_signatures = enforces_signatures();
  kernel.gpus = list_gpus();

  const std::string devices = read_file("/proc/devices").value_or("");
  for (const auto line : split(devices, '\n')) {
    if (line.ends_with(" nvidia-uvm")) kernel.uvm_major = leading_number(std::string(line));
  }
  kernel.has_suspended = has_suspended();
  if (const auto value = value_after(read_file("/proc/driver/nvidia/params").value_or(""),
                                     "PreserveVideoMemoryAllocations:")) {
    kernel.preserves_video_memory = *value != "0";
  }
  kernel.has_uvm_hmm_with_kaslr = first_line("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm") == "N" &&
                                  !contains(first_line("/proc/cmdline"), "nokaslr");
  kernel.has_nvswitch = !matching("/proc/driver/nvidia-nvswitch/devices", "*").empty();
  kernel.has_fabric_manager =
      kernel.has_nvswitch && std::ranges::any_of(matching("/proc", "[0-9]*/comm"), [](const auto& path) {
        return first_line(path).starts_with("nv-fabricmanage");
      });
  const std::string memory = read_file("/proc/meminfo").value_or("");
  if (const auto value = value_after(memory, "MemFree:")) kernel.memory_free = leading_number(*value) * kKiB;
  if (const auto value = value_after(memory, "MemAvailable:"))
    kernel.memory_available = leading_number(*value) * kKiB;
  return kernel;
}

void probe_devices(Kernel& kernel) {
  if (kernel.gpus) {
    for (PciGpu& gpu : *kernel.gpus) {
      // A laptop's sleeping GPU reads as all ones too, and reading would wake it.
      const std::string device = "/sys/bus/pci/devices/" + gpu.address;
      gpu.is_off_bus = first_line(device + "/power/runtime_status") != "suspended" &&
                       read_file(device + "/config", 2) == "\xff\xff";
    }
  }
  for (const std::string& path : node_paths(kernel)) kernel.nodes.push_back(try_node(path));
}

}  // namespace gpuguard::diagnosis
