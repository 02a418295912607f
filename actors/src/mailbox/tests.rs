use super::ring;

#[test]
fn records_of_every_size_cross_threads_whole_and_in_order() {
    const RECORDS: u64 = 5000;
    let size = |index: u64| {
        if index % 997 == 5 { 100_000 } else { (index * 37 % 300) as usize }
    };
    let (mut writer, mut reader) = ring(0);
    let writing = std::thread::spawn(move || {
        for index in 0..RECORDS {
            // Room that is never used.
            writer.reserve(size(index + 1) / 2);
            let record = writer.reserve(size(index) + 100);
            // SAFETY: within the room reserved.
            unsafe {
                record.write_bytes(index as u8, size(index));
                writer.publish(record.add(size(index)));
            }
        }
    });
    let mut released = 0;
    while released < RECORDS {
        reader.refresh();
        // SAFETY: each call follows the one that its contract names.
        unsafe {
            while reader.peek().is_some() {
                reader.take();
            }
            for index in released..reader.taken() {
                let record = std::slice::from_raw_parts(reader.oldest(), size(index));
                assert!(record.iter().all(|&byte| byte == index as u8), "record {index}");
                reader.release();
            }
        }
        released = reader.taken();
    }
    writing.join().unwrap();
}
