#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <fmt/format.h>

#include <csignal>
#include <map>
#include <nlohmann/json.hpp>

#include "policy/base/text.h"
#include "tools/cli/commands.h"
#include "tools/cli/jobs.h"

namespace gpuguard::cli {
namespace {

using ledger::Usage;

struct Metric {
  const char* name;
  const char* type;
  const char* help;
  std::uint64_t (*of)(const Usage&);
};

constexpr std::array kMetrics{Metric{"memory_used_bytes", "gauge", "GPU memory that the job holds.",
                                     [](const Usage& one) { return one.used; }},
                              Metric{"memory_limit_bytes", "gauge", "The job's limit; absent if it has none.",
                                     [](const Usage& one) { return one.limit; }},
                              Metric{"memory_peak_bytes", "gauge", "The most that the job has held.",
                                     [](const Usage& one) { return one.peak; }},
                              Metric{"processes", "gauge", "The job's live processes.",
                                     [](const Usage& one) { return one.holders.size(); }},
                              Metric{"refusals_total", "counter", "Allocations refused at the limit.",
                                     [](const Usage& one) { return one.refusals; }},
                              Metric{"refused_bytes_total", "counter", "What those allocations asked for.",
                                     [](const Usage& one) { return one.refused_bytes; }}};

// With control characters gone, a JSON string has Prometheus's own escapes, and valid UTF-8.
std::string label_value(std::string_view text) {
  return nlohmann::json(printable(text)).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string exposition() {
  // Jobs with no name can have one label, and two equal label sets would fail the whole scrape.
  std::map<std::string, std::vector<Usage>> by_labels;
  for (Usage& account : jobs_on_cards()) {
    by_labels[fmt::format("job={},gpu={},user={}", label_value(account.job), label_value(account.uuid),
                          label_value(owner_of(account)))]
        .push_back(std::move(account));
  }
  std::string text;
  for (const Metric& metric : kMetrics) {
    text += fmt::format("# HELP gpuguard_{0} {1}\n# TYPE gpuguard_{0} {2}\n", metric.name, metric.help,
                        metric.type);
    for (const auto& [labels, accounts] : by_labels) {
      std::uint64_t sum = 0;
      for (const Usage& account : accounts) sum = plus(sum, metric.of(account));
      if (sum != kUnlimited) text += fmt::format("gpuguard_{}{{{}}} {}\n", metric.name, labels, sum);
    }
  }
  return text;
}

void answer(evhttp_request* request, void* /*unused*/) {
  const std::string text = exposition();
  evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                    "text/plain; version=0.0.4; charset=utf-8");
  evbuffer_add(evhttp_request_get_output_buffer(request), text.data(), text.size());
  evhttp_send_reply(request, HTTP_OK, "OK", nullptr);
}

// "9455", ":9455", "0.0.0.0:9455" or "[::1]:9455". With no host, it is loopback.
std::pair<std::string, std::uint16_t> parse_address(const std::string& typed) {
  const auto address = cleaned(typed);
  const auto colon = address.rfind(':');
  const std::string port(address.substr(colon + 1));
  auto host = colon == std::string_view::npos ? "" : address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!all_digits(port) || port.size() > 5 || std::stoi(port) > UINT16_MAX) {
    throw Failure(fmt::format("--listen \"{}\" is not PORT or HOST:PORT (example: --listen 9455)", typed));
  }
  return {std::string(host.empty() ? "127.0.0.1" : host), static_cast<std::uint16_t>(std::stoi(port))};
}

void serve(const std::string& address) {
  const auto [host, port] = parse_address(address);
  std::signal(SIGPIPE, SIG_IGN);
  event_set_log_callback([](int, const char*) {});
  const std::unique_ptr<event_base, decltype(&event_base_free)> loop(event_base_new(), event_base_free);
  const std::unique_ptr<evhttp, decltype(&evhttp_free)> server(evhttp_new(loop.get()), evhttp_free);
  evhttp_set_allowed_methods(server.get(), EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
  evhttp_set_max_headers_size(server.get(), 16 * kKiB);
  evhttp_set_max_body_size(server.get(), 0);
  evhttp_set_timeout(server.get(), 60);
  evhttp_set_cb(server.get(), "/metrics", answer, nullptr);
  errno = EADDRNOTAVAIL;  // for a name that does not resolve
  if (evhttp_bind_socket(server.get(), host.c_str(), port) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            fmt::format("cannot listen on {}:{}", host, port));
  }
  fmt::print(stderr, "gpuguard: serving /metrics on {}:{}\n", printable(host), port);
  event_base_dispatch(loop.get());
}

}  // namespace

void add_metrics(CLI::App& app) {
  CLI::App* metrics = app.add_subcommand("metrics", "Print the jobs' figures for Prometheus, or serve them");
  metrics->footer("Example:\n  gpuguard metrics --listen 9455");
  const CLI::Option* listen = metrics->add_option("--listen")
                                  ->description("Serve /metrics on PORT (loopback) or HOST:PORT")
                                  ->option_text("ADDR");
  metrics->callback(
      [listen] { *listen ? serve(listen->as<std::string>()) : fmt::print("{}", exposition()); });
}

}  // namespace gpuguard::cli
