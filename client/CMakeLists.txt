kvrelay_library(client SOURCES client.cc DEPS kvrelay_base kvrelay_proto)

kvrelay_program(kvrelay
  SOURCES command/commands.cc command/input.cc command/json_output.cc command/main.cc
          command/text_output.cc command/up.cc command/worker_process.cc
  DEPS kvrelay_client kvrelay_hub CLI11::CLI11 PkgConfig::utf8proc)
# Parsing flags takes far longer to optimise than to run.
set_source_files_properties(command/main.cc PROPERTIES COMPILE_OPTIONS -O0)
