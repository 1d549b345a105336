kvrelay_library(client
  SOURCES client.cc client_sessions.cc connection.cc resumption.cc
  DEPS kvrelay_rpc)

set(flag_sources command/flags.cc command/main.cc command/request_flags.cc command/session_flags.cc)
kvrelay_program(kvrelay
  SOURCES ${flag_sources} command/commands.cc command/doctor.cc command/generate_commands.cc
          command/inline_function.cc command/input.cc command/json_output.cc command/prompt.cc
          command/session_commands.cc command/session_lookup.cc command/shell.cc
          command/text_output.cc command/up.cc command/worker_pair.cc command/worker_process.cc
  DEPS kvrelay_client kvrelay_cpu kvrelay_cuda kvrelay_hub absl::time CLI11::CLI11 PkgConfig::utf8proc)
# Parsing flags takes far longer to optimise than to run.
set_source_files_properties(${flag_sources} PROPERTIES COMPILE_OPTIONS -O0)
