"""The kernel for `AttendedProducts`. It holds one row's pairs at a time, and none for padding."""

import numpy as np

from pipeline.model.primitives.scratch import matrix, multiply, padded
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS as LINE
from pipeline.runtime.simd import load, read, store, total, where_positive, write, zeros

Array = np.ndarray
Arrays = tuple[Array, ...]


@numba_kernel
def _prepare(slots: Arrays, dim: int, variables: Array) -> tuple[Arrays, Arrays]:
    """W, b and h, and room for a row's slots, embeddings, products, hidden units and attention."""
    size, most = len(variables) // (dim + 2), (slots[1] != 0).sum(axis=1).max()
    parts, pairs = variables.reshape(dim + 2, size), most * (most - 1) // 2
    network = padded(parts[:dim]), padded(parts[dim : dim + 1]), padded(parts[dim + 1 :])
    matrices = matrix(most, dim), matrix(pairs, dim), matrix(pairs, size)
    return network, (np.zeros(most, np.int32), *matrices, np.zeros(pairs, np.float32))


@numba_kernel
def _attend(slots: Arrays, row: int, table: Array, network: Arrays, room: Arrays) -> int:
    """Fill the room. Returns how many slots count."""
    (indices, values), (kernel, bias, query) = slots, network
    active, embeddings, products, hidden, attention = room
    width, size, count, pairs = products.shape[1], hidden.shape[1], 0, 0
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
        shift, slopes = read(bias, k, LINE), read(query, k, LINE)
        for pair in range(pairs):
            line = read(hidden, pair * size + k, LINE) + shift
            attention[pair] += total(where_positive(line, line) * slopes)
    _softmax_times_length(attention[:pairs])
    return count


@numba_kernel
def _softmax_times_length(numbers: Array) -> None:
    """exp(x) as the 64th power of a short series, which vectorises where a call would not."""
    one, top, whole = np.float32(1), np.float32(-np.inf), np.float32(0)
    for number in numbers:
        top = number if number > top else top
    for index in range(len(numbers)):
        x = max(numbers[index] - top, np.float32(-40)) * np.float32(1 / 64)
        power = one + x * np.float32(1 / 5)
        for divisor in range(4, 0, -1):
            power = one + x * np.float32(1 / divisor) * power
        for _ in range(6):
            power *= power
        numbers[index], whole = power, whole + power
    numbers *= np.float32(len(numbers)) / whole


@numba_kernel
def attend(slots: Arrays, table: Array, own: Arrays, out: Array) -> None:
    network, room = _prepare(slots, table.shape[1], own[1])
    products, attention = room[2], room[4]
    for row in range(len(out)):
        count = _attend(slots, row, table, network, room)
        for k in range(0, out.shape[1], LINE):
            one = other = zeros(LINE)
            for pair in range(count * (count - 1) // 2):
                product = read(products, pair * products.shape[1] + k, LINE)
                one, other = other, one + product * attention[pair]
            store(out, row, k, one + other)


@numba_kernel
def attend_backward(
    slots: Arrays, table: Array, own: Arrays, of_out: Array, of_table: Array, of_variables: Array
) -> None:
    (indices, values), dim = slots, table.shape[1]
    network, room = _prepare(slots, dim, own[1])
    (kernel, bias, query), (active, embeddings, products, hidden, attention) = network, room
    width, size, units = products.shape[1], hidden.shape[1], len(own[1]) // (dim + 2)
    turned, of_logits = padded(kernel[:dim, :units].T), np.zeros_like(attention)
    of_kernel, of_rest, of_embeddings = matrix(dim, size), matrix(2, size), matrix(len(active), dim)
    for row in range(len(of_out)):
        count = _attend(slots, row, table, network, room)
        pairs, mean = count * (count - 1) // 2, np.float32(0)
        of_logits[:pairs] = 0
        for k in range(0, width, LINE):
            slope = load(of_out, row, k)
            for pair in range(pairs):
                of_logits[pair] += total(slope * read(products, pair * width + k, LINE))
        for pair in range(pairs):
            mean += attention[pair] * of_logits[pair]
        mean /= np.float32(pairs)
        for k in range(0, size, LINE):  # the hidden units give way to their gradients
            shift, slopes, of_bias, of_query = (
                read(bias, k, LINE),
                read(query, k, LINE),
                zeros(LINE),
                zeros(LINE),
            )
            for pair in range(pairs):
                line = read(hidden, pair * size + k, LINE) + shift
                passed = where_positive(
                    line, zeros(LINE) + attention[pair] * (of_logits[pair] - mean)
                )
                of_bias, of_query = of_bias + passed, of_query + passed * line
                write(hidden, pair * size + k, passed * slopes)
            store(of_rest, 0, k, load(of_rest, 0, k) + of_bias * slopes)
            store(of_rest, 1, k, load(of_rest, 1, k) + of_query)
        multiply(products.T, hidden, of_kernel, dim, pairs, True)
        multiply(hidden, turned, products, pairs, units, False)  # and so do the products
        for k in range(0, width, LINE):
            slope, pair = load(of_out, row, k), 0
            for i in range(count):
                line, gradient = read(embeddings, i * width + k, LINE), zeros(LINE)
                for j in range(i):
                    at = j * width + k
                    of_pair = (
                        read(products, (pair + j) * width + k, LINE)
                        + slope * attention[np.uint64(pair + j)]
                    )
                    gradient = gradient + of_pair * read(embeddings, at, LINE)
                    write(of_embeddings, at, read(of_embeddings, at, LINE) + of_pair * line)
                write(of_embeddings, i * width + k, gradient)
                pair += i
            for i in range(count):
                target, x = indices[row, active[i]], values[row, active[i]]
                store(
                    of_table, target, k, load(of_table, target, k) + load(of_embeddings, i, k) * x
                )
    of_parts = of_variables.reshape(dim + 2, units)
    of_parts[:dim] += of_kernel[:dim, :units]
    of_parts[dim:] += of_rest[:2, :units]
