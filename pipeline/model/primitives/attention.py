"""The kernels for `AttendedProducts` (AFM). They hold one row's pairs at a time."""

import numpy as np

from pipeline.model.primitives.scratch import matrix, multiply, padded
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS as LINE
from pipeline.runtime.simd import load, read, store, total, where_positive, write, zeros

Array = np.ndarray
Arrays = tuple[Array, ...]

# exp(x) is computed as exp(x / 2^6)^(2^6), where a Taylor series of degree 5 is accurate enough.
EXP_SQUARINGS, EXP_DEGREE = 6, 5
EXP_SCALE = 1 / 2**EXP_SQUARINGS
MIN_LOGIT = -40  # keeps the series in its accurate range; exp(-40) is negligible in a softmax


@numba_kernel
def _prepare(slots: Arrays, dim: int, variables: Array) -> tuple[Arrays, Arrays]:
    """Unpack the attention network (W, b, h), and allocate scratch arrays for one row."""
    size = len(variables) // (dim + 2)
    max_slots = (slots[1] != 0).sum(axis=1).max()
    parts = variables.reshape(dim + 2, size)
    pairs = max_slots * (max_slots - 1) // 2
    network = padded(parts[:dim]), padded(parts[dim : dim + 1]), padded(parts[dim + 1 :])
    matrices = matrix(max_slots, dim), matrix(pairs, dim), matrix(pairs, size)
    return network, (np.zeros(max_slots, np.int32), *matrices, np.zeros(pairs, np.float32))


@numba_kernel
def _attend(slots: Arrays, row: int, table: Array, network: Arrays, scratch: Arrays) -> int:
    """Run one row's forward pass into `scratch`, and return its number of non-padding slots."""
    indices, values = slots
    kernel, bias, query = network
    active, embeddings, products, hidden, attention = scratch
    width, size = products.shape[1], hidden.shape[1]
    count = pairs = 0
    for slot in range(indices.shape[1]):
        if values[row, slot]:
            squares = zeros(LINE)
            for k in range(0, width, LINE):
                line = load(table, indices[row, slot], k) * values[row, slot]
                write(embeddings, count * width + k, line)
                squares = squares + line * line
            active[count] = slot
            count += total(squares) != 0
    for i in range(count):
        for k in range(0, width, LINE):
            line = read(embeddings, i * width + k, LINE)
            for j in range(i):
                write(
                    products, (pairs + j) * width + k, line * read(embeddings, j * width + k, LINE)
                )
        pairs += i
    multiply(products, kernel, hidden, pairs, table.shape[1], False)
    attention[:pairs] = 0
    for k in range(0, size, LINE):
        bias_line, query_line = read(bias, k, LINE), read(query, k, LINE)
        for pair in range(pairs):
            line = read(hidden, pair * size + k, LINE) + bias_line
            attention[pair] += total(where_positive(line, line) * query_line)
    _softmax_times_length(attention[:pairs])
    return count


@numba_kernel
def _softmax_times_length(logits: Array) -> None:
    """Replace `logits` with their softmax, multiplied by their number.

    It approximates exp with a polynomial, which vectorizes where a call to `exp` would not.
    """
    one = np.float32(1)
    largest = np.float32(-np.inf)
    denominator = np.float32(0)
    for logit in logits:
        largest = logit if logit > largest else largest
    for index in range(len(logits)):
        x = max(logits[index] - largest, np.float32(MIN_LOGIT)) * np.float32(EXP_SCALE)
        power = one + x * np.float32(1 / EXP_DEGREE)
        for divisor in range(EXP_DEGREE - 1, 0, -1):
            power = one + x * np.float32(1 / divisor) * power
        for _ in range(EXP_SQUARINGS):
            power *= power
        logits[index] = power
        denominator += power
    logits *= np.float32(len(logits)) / denominator


@numba_kernel
def attend(slots: Arrays, table: Array, params: Arrays, out: Array) -> None:
    network, scratch = _prepare(slots, table.shape[1], params[1])
    products, attention = scratch[2], scratch[4]
    for row in range(len(out)):
        count = _attend(slots, row, table, network, scratch)
        for k in range(0, out.shape[1], LINE):
            one = other = zeros(LINE)  # two accumulators hide the latency of an addition
            for pair in range(count * (count - 1) // 2):
                product = read(products, pair * products.shape[1] + k, LINE)
                one, other = other, one + product * attention[pair]
            store(out, row, k, one + other)


@numba_kernel
def attend_backward(
    slots: Arrays,
    table: Array,
    params: Arrays,
    grad_out: Array,
    grad_table: Array,
    grad_variables: Array,
) -> None:
    indices, values = slots
    dim = table.shape[1]
    network, scratch = _prepare(slots, dim, params[1])
    kernel, bias, query = network
    active, embeddings, products, hidden, attention = scratch
    width, size, units = products.shape[1], hidden.shape[1], len(params[1]) // (dim + 2)
    kernel_transposed = padded(kernel[:dim, :units].T)
    grad_attention = np.zeros_like(attention)
    grad_kernel, grad_bias_query = matrix(dim, size), matrix(2, size)
    grad_embeddings = matrix(len(active), dim)
    for row in range(len(grad_out)):
        count = _attend(slots, row, table, network, scratch)
        pairs = count * (count - 1) // 2
        mean = np.float32(0)
        grad_attention[:pairs] = 0
        for k in range(0, width, LINE):
            grad = load(grad_out, row, k)
            for pair in range(pairs):
                grad_attention[pair] += total(grad * read(products, pair * width + k, LINE))
        for pair in range(pairs):
            mean += attention[pair] * grad_attention[pair]
        mean /= np.float32(pairs)
        for k in range(0, size, LINE):  # overwrite `hidden` with its gradient
            bias_line, query_line = read(bias, k, LINE), read(query, k, LINE)
            grad_bias = grad_query = zeros(LINE)
            for pair in range(pairs):
                line = read(hidden, pair * size + k, LINE) + bias_line
                grad_logit = attention[pair] * (grad_attention[pair] - mean)
                masked_grad = where_positive(line, zeros(LINE) + grad_logit)
                grad_bias, grad_query = grad_bias + masked_grad, grad_query + masked_grad * line
                write(hidden, pair * size + k, masked_grad * query_line)
            store(grad_bias_query, 0, k, load(grad_bias_query, 0, k) + grad_bias * query_line)
            store(grad_bias_query, 1, k, load(grad_bias_query, 1, k) + grad_query)
        multiply(products.T, hidden, grad_kernel, dim, pairs, True)
        # Overwrite `products` with their gradient through the attention network.
        multiply(hidden, kernel_transposed, products, pairs, units, False)
        for k in range(0, width, LINE):
            grad = load(grad_out, row, k)
            pair = 0
            for i in range(count):
                line, gradient = read(embeddings, i * width + k, LINE), zeros(LINE)
                for j in range(i):
                    at = j * width + k
                    grad_pair = (
                        read(products, (pair + j) * width + k, LINE)
                        + grad * attention[np.uint64(pair + j)]
                    )
                    gradient = gradient + grad_pair * read(embeddings, at, LINE)
                    write(grad_embeddings, at, read(grad_embeddings, at, LINE) + grad_pair * line)
                write(grad_embeddings, i * width + k, gradient)
                pair += i
            for i in range(count):
                target, x = indices[row, active[i]], values[row, active[i]]
                store(
                    grad_table,
                    target,
                    k,
                    load(grad_table, target, k) + load(grad_embeddings, i, k) * x,
                )
    grad_parts = grad_variables.reshape(dim + 2, units)
    grad_parts[:dim] += grad_kernel[:dim, :units]
    grad_parts[dim:] += grad_bias_query[:2, :units]
