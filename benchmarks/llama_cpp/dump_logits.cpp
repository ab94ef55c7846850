// Runs one prompt through libllama, and writes the logits of every position to a file.
//
//     dump_logits MODEL.gguf THREADS OUTPUT TOKEN_ID...
//
// The file holds the bytes of the model's tensors as a uint64, then a row of float32 a token.

#include <llama.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr int kFirstToken = 4;  // in argv

void require(bool holds, const char* message) {
  if (!holds) {
    std::fprintf(stderr, "dump_logits: %s\n", message);
    std::exit(1);
  }
}

llama_context* new_context(llama_model* model, int tokens, int threads) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = tokens;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;  // as it is served
  return llama_init_from_model(model, params);
}

}  // namespace

int main(int argc, char** argv) {
  require(argc > kFirstToken, "usage: dump_logits MODEL.gguf THREADS OUTPUT TOKEN_ID...");
  const int tokens = argc - kFirstToken;

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  require(model != nullptr, "the model did not load");
  llama_context* context = new_context(model, tokens, std::atoi(argv[2]));
  require(context != nullptr, "the context was not made");

  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos position = 0; position < tokens; ++position) {
    const int row = llama_batch_ext_add_token(batch, 0, std::atoi(argv[kFirstToken + position]));
    require(row == position && llama_batch_ext_set_pos(batch, row, &position) &&
                llama_batch_ext_set_output_logits(batch, row, true),
            "a token was refused");
  }
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "the prompt failed");

  std::FILE* file = std::fopen(argv[3], "wb");
  require(file != nullptr, "the output did not open");
  const std::uint64_t weight_bytes = llama_model_size(model);
  std::fwrite(&weight_bytes, sizeof weight_bytes, 1, file);
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int row = 0; row < tokens; ++row) {
    std::fwrite(llama_get_logits_ith(context, row), sizeof(float), vocabulary, file);
  }
  require(!std::ferror(file) && std::fclose(file) == 0, "the output was not written");

  llama_batch_ext_free(batch);
  llama_free(context);
  llama_model_free(model);
}
