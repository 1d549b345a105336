# The hub, model and text libraries are for common/worker/fetch_model.h, which is header-only.
kvrelay_library(command
  DEPS kvrelay_client kvrelay_cpu kvrelay_cuda kvrelay_flags kvrelay_hub kvrelay_model kvrelay_text
       absl::time PkgConfig::edit)
kvrelay_program(kvrelay SOURCES main.cc DEPS kvrelay_command)
# The command waits for workers and for people. It takes far longer to optimise than to run.
target_compile_options(kvrelay_command PRIVATE -O0)
target_compile_options(kvrelay PRIVATE -O0)
