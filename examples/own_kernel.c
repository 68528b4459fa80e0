/* A kernel for own_kernel.py: an exponential moving average along each row. Every thread takes some of the rows. */
#include <ATen/dlpack.h> /* PyTorch's copy of DLPack's one header. */

int moving_average(const DLTensor *x, double decay, DLTensor *out, int64_t thread, int64_t threads) {
    if (x->ndim != 2) return 1;
    const int64_t rows = x->shape[0], length = x->shape[1];
    for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; row++) {
        const float *values = (const float *)x->data + row * length;
        float *averages = (float *)out->data + row * length, average = 0;
        for (int64_t i = 0; i < length; i++) averages[i] = average = decay * average + (1 - decay) * values[i];
    }
    return 0;
}
