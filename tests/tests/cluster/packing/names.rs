//! Names that are not ASCII, in archives that do and do not say how they are encoded.

use super::*;

impl Desk {
    async fn listing_in(&self, archive: &str, encoding: &str) -> String {
        let archive = || Archive::from(self.path(archive)).name_encoding(encoding.parse().unwrap());
        let (report, listing) = self.unpack(archive, options()).await.unwrap();
        assert_failures(&report, &[]);
        listing
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_zip_in_a_code_page_is_refused_until_its_encoding_is_given() {
    let desk = Desk::new().await;
    // GBK's 猫 is valid UTF-8, and the second byte of Shift JIS's 表 is a backslash.
    for (name, encoding) in [("猫", "gbk"), ("表", "cp932"), ("Käse", "cp850"), ("кот", "CP866")]
    {
        desk.python(&format!(
            r"write_zip('a.zip', [Member('{name}\\a'.encode('{encoding}'), system=WINDOWS),
    Member('é'.encode(), system=WINDOWS, flags=UTF8_FLAG)])"
        ));
        assert!(desk.refusal("a.zip").await.contains("--name-encoding"));
        let mut expected = [format!("{name}/a=x"), "é=x".into()];
        expected.sort();
        assert_eq!(desk.listing_in("a.zip", encoding).await, expected.join(" "));
    }
    desk.python("write_zip('unix.zip', [Member(name.encode('gbk')) for name in '猫狗'])");
    assert!(desk.refusal("unix.zip").await.contains("--name-encoding"));
    for label in ["gkb", "utf-16", "cp1"] {
        assert!(label.parse::<phdfs_client::NameEncoding>().is_err(), "{label}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_zips_unicode_field_names_a_member_unless_it_is_out_of_date() {
    let desk = Desk::new().await;
    desk.python(
        r"def member(plain, checked, name):
    field = struct.pack('<BI', 1, zlib.crc32(checked)) + name.encode()
    return Member(plain, system=WINDOWS, extra=struct.pack('<HH', 0x7075, len(field)) + field)
write_zip('a.zip', [member(b'?', b'?', '猫'), member(b'?', b'?', '狗'), member(b'new', b'old', 'é')])",
    );
    assert_eq!(desk.listing_of("a.zip").await, "new=x 狗=x 猫=x");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tar_in_a_code_page_has_no_name_taken_for_utf8() {
    let desk = Desk::new().await;
    desk.sh(
        r"cat=$'\xc3\xa8' dog=$'\xb9\xb7'; echo 1 > $cat; echo 2 > $dog; echo 3 > a; ln -s $dog link
              for format in gnu pax; do tar --format=$format -cf $format a $cat $dog link; done",
    );
    for name in ["gnu", "pax"] {
        let (report, listing) = desk.unpack(|| desk.path(name).into(), options()).await.unwrap();
        assert_failures(
            &report,
            &["is in doubt", "name is not UTF-8; give", "target is not UTF-8"],
        );
        assert_eq!(listing, "a=3");
        assert_eq!(desk.listing_in(name, "gbk").await, "a=3 link=2 狗=2 猫=1");
    }
    // A pipe cannot be read ahead.
    let stream = || Archive::stream("pipe", fs::File::open(desk.path("gnu")).unwrap());
    let (report, _) = desk.unpack(stream, options()).await.unwrap();
    assert_failures(&report, &["such as \"è\", may be garbled"; 2]);

    desk.sh("echo 4 > é; tar --format=pax -cf declared é");
    assert_eq!(desk.listing_in("declared", "gbk").await, "é=4");
}
