// libFuzzer targets for the parsers that this project wrote. FUZZ_TARGET picks one.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "diagnosis/rules/rules.h"
#include "policy/files.h"
#include "policy/job.h"
#include "policy/ledger/reader.h"
#include "policy/ledger/share.h"
#include "policy/site.h"
#include "policy/visible_devices.h"
#include "tools/report/page.h"
#include "tools/report/summary.h"

namespace {

using namespace gpuguard;

void check(bool holds) {
  if (!holds) std::abort();
}

const std::string& scratch() {
  static const std::string folder = std::getenv("FUZZ_SCRATCH");
  return folder;
}

void settings(const std::string& input) {
  for (const Setting& setting : settings_table()) {
    const std::string entry = std::string(setting.name) + '=' + input;
    const Settings read = read_settings(std::array<const char*, 2>{entry.c_str()}.data());
    if (setting.name == "GPUGUARD_LIMIT")
      check(cleaned(input.c_str()).empty() || read.limit.is_set() == read.errors.empty());
  }
  check(printable(input).find_first_of("\n\x1b") == std::string::npos);
  job_of({}, input, input);
}

void site(const std::string& input) {
  for (const std::string& error : parse_site(input).settings.errors) check(error.starts_with(kSiteFile));
}

void proc(const std::string& input) {
  diagnosis::Facts facts;
  facts.incident = {.stage = diagnosis::Stage::init, .driver_code = 100, .missing_library = input};
  facts.kernel.driver = diagnosis::Version::find(input);
  facts.libraries.loader_error = input;
  facts.libraries.libcuda = {input, diagnosis::Version::find(file_name(input)), 1};
  facts.libraries.cudnn_copies = facts.libraries.mapped = {input};
  facts.process.environment["CUDA_VISIBLE_DEVICES"] = value_after(input, "MemFree:").value_or(input);
  facts.nvml.cards.emplace_back().uuid = "GPU-aa";
  check(apply_rules(facts).size() <= 3);
  predicted_ordinal(input, 0, "GPU-aa");
}

// The input overwrites the start of a live process's ledger.
void ledger_file(const std::string& input) {
  ledger::Share share({scratch(), "fuzz.ledger"}, {{}, {}, 0, kGiB, kGiB}, {});
  share.set(kMiB);
  const std::string path = ledger::folder_path(scratch(), geteuid()) + "/fuzz.ledger";
  std::fstream(path, std::ios::in | std::ios::out)
      .seekp(sizeof ledger::kMagic)
      .write(input.data(), std::ssize(input));
  ledger::read_accounts(scratch(), geteuid());
  share.sweep();
  share.limit();
  check(share.held() == kMiB && share.held_by_others() == 0 && !share.try_raise(2 * kGiB, kGiB));
  unlink(path.c_str());
}

void trace(const std::string& input) {
  const std::string path = scratch() + "/trace";
  std::ofstream(path) << input;
  report::Analysis analysis;
  try {
    report::read_records({path}, [&](const report::Record& record) { analysis.take(record); }, [](double) {});
  } catch (const std::runtime_error& error) {
    return check(contains(error.what(), ", line "));
  }
  analysis.finish();
  check(!contains(as_text(analysis), "\x1b") && !contains(as_page(analysis), "<script"));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const auto target = std::map<std::string, void (*)(const std::string&)>{
      {"settings", settings},
      {"site", site},
      {"proc", proc},
      {"ledger", ledger_file},
      {"trace", trace}}.at(std::getenv("FUZZ_TARGET"));
  target({data, size});
  return 0;
}
