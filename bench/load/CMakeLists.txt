kvrelay_library(load
  SOURCES chart.cc csv.cc driver.cc grpc_target.cc html_report.cc http_target.cc json_lines.cc
          openai_stream.cc options.cc report_files.cc summary.cc sweep.cc tables.cc target.cc
          timestamps.cc trace.cc workload.cc ../../client/command/input.cc
  DEPS kvrelay_client kvrelay_worker absl::time CURL::libcurl PkgConfig::utf8proc)
kvrelay_program(kvrelay-load SOURCES main.cc DEPS kvrelay_load)
