kvrelay_library(http_openai DEPS kvrelay_http)
