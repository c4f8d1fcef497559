#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>

#include "diagnosis/probes/probes.h"
#include "policy/base/files.h"
#include "policy/base/text.h"

namespace gpuguard::diagnosis {
namespace {

void add_once(std::vector<std::string>& list, std::string_view entry) {
  if (!entry.empty() && std::ranges::find(list, entry) == list.end()) list.emplace_back(entry);
}

std::vector<std::string> mapped_files() {
  std::vector<std::string> paths;
  const std::string maps = read_file("/proc/self/maps").value_or("");
  for (auto line : split(maps, '\n')) {
    // An upgrade can replace a library under a running program.
    if (line.ends_with(" (deleted)")) line.remove_suffix(10);
    if (const auto start = line.find('/'); start != std::string_view::npos)
      add_once(paths, line.substr(start));
  }
  return paths;
}

// Where the loader looks, and where CUDA's libraries are often put without telling it.
std::vector<std::string> search_folders(const std::vector<std::string>& mapped) {
  std::vector<std::string> folders;
  const char* variable = std::getenv("LD_LIBRARY_PATH");
  for (const auto folder : split(variable != nullptr ? variable : "", ':')) add_once(folders, folder);
  const std::string cache = read_file("/etc/ld.so.cache").value_or("");
  for (const auto entry : split(cache, '\0')) {
    if (entry.starts_with('/') && (contains(entry, "/libcud") || contains(entry, "/libnvidia-ml")))
      add_once(folders, folder_of(entry));
  }
  for (const char* folder : {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64",
                             "/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", "/usr/local/cuda/lib64"}) {
    add_once(folders, folder);
  }
  for (const std::string& path : mapped) {
    if (const auto at = path.find("-packages/"); at != std::string::npos)
      add_once(folders, path.substr(0, at) + "-packages/nvidia/cudnn/lib");
  }
  return folders;
}

LibraryFile file_at(const std::string& path) {
  struct stat status {};
  const std::string real = resolved(path);
  const auto version = Version::find(file_name(real));
  // WSL's and Jetson's libcuda.so.1.1 is not a driver version.
  return {real, version && version->parts[0] > 1 ? version : std::nullopt,
          stat(real.c_str(), &status) == 0 ? static_cast<Bytes>(status.st_size) : kUnlimited};
}

std::vector<std::string> copies_of(const std::vector<std::string>& folders, std::string_view pattern) {
  std::vector<std::string> copies;
  for (const std::string& folder : folders) {
    for (const std::string& path : matching(folder, pattern)) add_once(copies, resolved(path));
  }
  return copies;
}

}  // namespace

Libraries probe_libraries(const Incident& incident, const Loader& loader) {
  Libraries libraries;
  if (incident.loads_libcuda) loader.open("libcuda.so.1", RTLD_LAZY);
  libraries.mapped = mapped_files();
  for (const std::string& path : libraries.mapped) {
    if (file_name(path).starts_with("libcuda.so") && !libraries.libcuda) libraries.libcuda = file_at(path);
    if (file_name(path).starts_with("libnvidia-ml.so")) libraries.nvml = file_at(path);
  }
  const auto folders = search_folders(libraries.mapped);
  for (const std::string& path : copies_of(folders, "libcuda.so*"))
    libraries.libcuda_copies.push_back(file_at(path));
  if (const auto copies = copies_of(folders, "libnvidia-ml.so.1"); !libraries.nvml && !copies.empty())
    libraries.nvml = file_at(copies[0]);
  libraries.cudnn_copies = copies_of(folders, "libcudnn.so.[0-9]");

  // The program may never have asked why its dlopen failed.
  libraries.loader_error = incident.loader_error;
  if (libraries.loader_error.empty() && !incident.missing_library.empty() &&
      loader.open(incident.missing_library.c_str(), RTLD_NOW) == nullptr) {
    libraries.loader_error = loader.error();
  }
  return libraries;
}

}  // namespace gpuguard::diagnosis
