#pragma once

#include <string>

#include "diagnosis/facts/facts.h"

namespace gpuguard::diagnosis {

inline constexpr const char* kAskForHigherCeiling =
    "end one of your jobs, which gpuguard ps lists, or ask the administrator for more in /etc/gpuguard.conf";
inline constexpr const char* kMendSiteFile =
    "the administrator must correct that file; gpuguard site check names each error";

// A cause that a rule has found, with its evidence and its fix.
struct Finding {
  // The inverse of `fields`. `field` gives the text that has a name.
  static Finding from_fields(auto field) {
    return {field("cause"), field("certainty") == "certain", field("evidence"), field("fix")};
  }

  // For a program to read.
  [[nodiscard]] Labelled fields() const {
    return {{"cause", cause},
            {"certainty", is_certain ? "certain" : "likely"},
            {"evidence", evidence},
            {"fix", fix}};
  }
  // For a person to read.
  [[nodiscard]] std::string sentence() const {
    return (is_certain ? "" : "likely, ") + evidence + " (" + cause + ')';
  }
  [[nodiscard]] Labelled notes() const {
    return {{"cause", cause == "unknown" ? cause : sentence()}, {"fix", fix}};
  }

  std::string cause;
  bool is_certain = false;
  std::string evidence;
  std::string fix;
};

}  // namespace gpuguard::diagnosis
